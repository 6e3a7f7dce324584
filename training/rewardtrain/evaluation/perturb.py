"""Small changes that should not alter which answer is better."""

import random
import re
from collections.abc import Callable
from functools import partial

from rewardserve.data.messages import Message
from rewardserve.data.sample import Completion, Steps, as_turns

_LONG_WORD = re.compile(r"[a-z]{5,}")
_WORDS_FOR_EACH_TYPO = 20


def _typos(text: str, chance: random.Random) -> str:
    """Two inner letters change places in one long word in twenty, and in at least one."""
    words, letters = list(_LONG_WORD.finditer(text)), list(text)
    for word in chance.sample(words, -(-len(words) // _WORDS_FOR_EACH_TYPO)):
        at = chance.randrange(word.start() + 1, word.end() - 2)
        letters[at], letters[at + 1] = letters[at + 1], letters[at]
    return "".join(letters)


def _formatting(text: str, _: random.Random) -> str:
    """Each sentence gets a line of its own, and the first long word is set in bold."""
    return _LONG_WORD.sub(r"**\g<0>**", re.sub(r"(?<=[a-z][.!?]) (?=[A-Z])", "\n", text), count=1)


def _applied(change: Callable[[str, random.Random], str], completion: Completion, chance: random.Random) -> Completion:
    if isinstance(completion, str):
        return change(completion, chance)
    if isinstance(completion, Steps):
        return Steps(steps=[change(step, chance) for step in completion.steps])
    turns = as_turns(completion, "assistant")
    return [Message.model_validate(turn | {"content": change(turn["content"], chance)}) for turn in turns]


PERTURBATIONS = {"typos": partial(_applied, _typos), "formatting": partial(_applied, _formatting)}
