"""Small changes that should not alter which answer is better."""

import random
import re
from collections.abc import Callable
from functools import partial

from rewardserve.data.messages import Message
from rewardserve.data.sample import Completion, Steps, as_turns

# Letters of any script, with the marks that Indic scripts, Thai and Arabic put on them.
_LETTER = r"(?:[^\W\d_]|[\u0300-\u036f\u064b-\u065f\u0900-\u0963\u0970-\u0dff\u0e31-\u0e3a\u0e47-\u0e4e])"
_WORD = re.compile(f"{_LETTER}+")
# In Chinese, Japanese and Korean, one character is a syllable or more.
_DENSE = re.compile(r"[\u3040-\u9fff\uac00-\ud7af]{2}")
_SENTENCE_END = re.compile(rf"(?<={_LETTER}[.!?؟।]) (?=[^\W\da-z])|(?<=[。！？])(?=\w)")
_PLACES_FOR_EACH_TYPO = 80


def _long_words(text: str) -> list[re.Match[str]]:
    return [word for word in _WORD.finditer(text) if len(word[0]) >= 5 or _DENSE.search(word[0])]


def _typos(text: str, chance: random.Random) -> str:
    """Two neighbours in a long word change places, at one such place in eighty and at least once."""
    places, letters = [], list(text)
    for word in _long_words(text):
        kept = 0 if _DENSE.search(word[0]) else 1  # A word's first and last letters stay.
        places += [at for at in range(word.start() + kept, word.end() - 1 - kept) if text[at] != text[at + 1]]
    for at in chance.sample(places, -(-len(places) // _PLACES_FOR_EACH_TYPO)):
        letters[at], letters[at + 1] = letters[at + 1], letters[at]
    return "".join(letters)


def _formatting(text: str, _: random.Random) -> str:
    """Each sentence gets a line of its own, and the first long word is set in bold."""
    text = _SENTENCE_END.sub("\n", text)
    if not (words := _long_words(text)):
        return text
    return f"{text[: words[0].start()]}**{words[0][0]}**{text[words[0].end() :]}"


def _applied(change: Callable[[str, random.Random], str], completion: Completion, chance: random.Random) -> Completion:
    if isinstance(completion, str):
        return change(completion, chance)
    if isinstance(completion, Steps):
        return Steps(steps=[change(step, chance) for step in completion.steps])
    turns = as_turns(completion, "assistant")
    return [Message.model_validate(turn | {"content": change(turn["content"], chance)}) for turn in turns]


PERTURBATIONS = {"typos": partial(_applied, _typos), "formatting": partial(_applied, _formatting)}
