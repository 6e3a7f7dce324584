"""For a vote: a reply's final answer, where no reference says whether a letter, a word or a value is wanted."""

import cmath
import re
from functools import lru_cache

from rewardserve.rewards.rules.math import algebra, finding, grading
from rewardserve.rewards.rules.math.notation import tidy
from rewardserve.rewards.rules.math.units import quantities

_MOST_WORDS = 3
_NOT_ALGEBRA = re.compile(r"[:%°]|\\approx|\d[-/]\d+[-/]\d")
_FORMULA = re.compile(r"(?:\([A-Ja-j]\)|[A-J]) ?[-+*/^(=\\] ?[\w(\\]|[a-j]$")
# Unless it is stated as the answer, a capital letter is more often a word or a heading's number.
_ONLY_A_CHOICE = re.compile(r"\(?[A-J]\)?|\(?[A-H][.):] .{1,80}")

# The same few answers meet again in each vote on a prompt.
_matches = lru_cache(maxsize=8192)(grading.matches)


def own_answer(reply: str) -> str | None:
    value = ", ".join(dict.fromkeys(map(tidy, finding.final_answers(reply))))
    answer = _letter_or_words(reply, has_value=bool(value)) or value
    _evaluate(answer)
    if grading.NO_VALUE.fullmatch(answer):
        return None
    return answer


@lru_cache(maxsize=8192)  # Many replies to one prompt give the same answer.
def _evaluate(answer: str) -> None:
    """An answer that cannot be evaluated in time ends here, and so holds up no other."""
    grading.matches(answer, "0", "")


def first_equal(answer: str, references: list[str], question: str) -> int | None:
    for place, reference in enumerate(references):
        if not _plainly_differ(reference, answer) and _matches(reference, answer, question):
            return place
    return None


def _plainly_differ(one: str, other: str) -> bool:
    """Most answers differ, and SymPy can take a second to give up on showing that two are equal."""
    first, second = _sampled(one), _sampled(other)
    if not first or not second or first.subject != second.subject:
        return False
    return not cmath.isclose(first.value, second.value, rel_tol=1e-4, abs_tol=1e-9)


@lru_cache(maxsize=8192)
def _sampled(text: str) -> algebra.Sampled | None:
    """None for what is not compared as plain algebra."""
    may_have_unit = quantities(text, "1 kg")[0].value != text
    if may_have_unit or _NOT_ALGEBRA.search(text) or grading.is_in_words(text) or grading.choices(text):
        return None
    return algebra.sampled(text)


def _letter_or_words(reply: str, has_value: bool) -> str | None:
    answers = finding.final_answers(reply, in_words=True)
    if len(answers) != 1:
        return None
    [answer] = answers
    text = tidy(answer)
    is_stated = bool(finding.stated_answers(reply, in_words=True))
    may_be_choice = is_stated or ("\n" not in answer and _ONLY_A_CHOICE.fullmatch(text))
    if may_be_choice and not _FORMULA.match(text):
        letters = grading.choices(text)
        if len(letters) == 1:
            return letters.pop()
    if has_value and not is_stated:
        return None
    words = grading.EXPLANATION.sub("", text)
    most_words = _MOST_WORDS if is_stated else 1
    if grading.is_in_words(words) and len(words.split()) <= most_words:
        return words
    return None
