"""Small changes that should not alter which answer is better."""

import math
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
_LONG_WORD_LETTERS = 5


def _long_words(text: str) -> list[re.Match[str]]:
    return [word for word in _WORD.finditer(text) if len(word[0]) >= _LONG_WORD_LETTERS or _DENSE.search(word[0])]


def _typos(text: str, rng: random.Random) -> str:
    """Two neighbours in a long word change places, at one such place in eighty and at least once."""
    places = []
    for word in _long_words(text):
        start, end = word.span()
        if not _DENSE.search(word[0]):  # A word's first and last letters stay.
            start += 1
            end -= 1
        places += [at for at in range(start, end - 1) if text[at] != text[at + 1]]
    typos = math.ceil(len(places) / _PLACES_FOR_EACH_TYPO)
    letters = list(text)
    for at in rng.sample(places, typos):
        letters[at], letters[at + 1] = letters[at + 1], letters[at]
    return "".join(letters)


def _formatting(text: str, _: random.Random) -> str:
    """Each sentence gets a line of its own, and the first long word is set in bold."""
    text = _SENTENCE_END.sub("\n", text)
    words = _long_words(text)
    if not words:
        return text
    start, end = words[0].span()
    return f"{text[:start]}**{text[start:end]}**{text[end:]}"


def _applied(change: Callable[[str, random.Random], str], completion: Completion, rng: random.Random) -> Completion:
    if isinstance(completion, str):
        return change(completion, rng)
    if isinstance(completion, Steps):
        return Steps(steps=[change(step, rng) for step in completion.steps])
    turns = as_turns(completion, "assistant")
    return [Message.model_validate(turn | {"content": change(turn["content"], rng)}) for turn in turns]


PERTURBATIONS = {"typos": partial(_applied, _typos), "formatting": partial(_applied, _formatting)}
