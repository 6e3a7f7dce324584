"""An answer against a reference. The reference's form says how both are read."""

import re
from decimal import Decimal
from functools import lru_cache
from math import gcd
from typing import NamedTuple

from rewardserve.errors import BadReference
from rewardserve.rewards.protocol import ItemScore
from rewardserve.rewards.rules.math import algebra, finding
from rewardserve.rewards.rules.math.notation import tidy
from rewardserve.rewards.rules.math.units import quantities, unit_ratios
from rewardserve.rewards.rules.text_rule import Reference, verdict

_LONGEST_LIST = 100
_CHOICE = re.compile(r"\(?([A-J])\)?|\(([a-j])\)")
_CHOSEN = re.compile(
    r"(?i:option |choice )?(?:\(([A-Ja-j])\)|([A-J])"
    r"(?=[.:)]|,? (?:because|since|which|is|not)\b|, (?!or\b|and\b|maybe)[a-z]{2}| [-\d\\])|([A-Ja-j])$)"
)
_HEDGED_CHOICE = r"\b(?:or|maybe|perhaps|possibly) \(?([A-J])\b"
_LABELLED_CHOICE = r"(?<![\w(])\(?([A-J])[):]"
_ADDED_CHOICE = r"^\W*and ([A-J])\b"
_OTHER_CHOICE = re.compile(f"{_HEDGED_CHOICE}|{_LABELLED_CHOICE}|{_ADDED_CHOICE}")
_LABEL = re.compile(r"\A(?:\([A-J]\)|[A-J][:)]) (?=[-\d\\$(])")
_WORDS = re.compile(r"[^\W\d_]{2,}(?:[ '-][^\W\d_]+)*")
# Letters that are more likely multiplied than read: mgh, xy, abc.
_PRODUCT = re.compile(r"[b-df-hj-np-tv-zB-DF-HJ-NP-TV-Z ]+|[abcxyz ]+")
EXPLANATION = re.compile(r"[,;:(] ?(?!.*\b(?:or|maybe|perhaps)\b)\w+ \w+ \w.*| (?:because|since) .*")
# Its groups are the hour, the minutes, and the a or p of a.m. or p.m.
_CLOCK = re.compile(r"([01]?\d|2[0-4])(?::([0-5]\d))? ?(?:([ap])\.? ?m\.?)?", re.IGNORECASE)
# Dates, versions and ratios of three terms look like arithmetic.
_NUMBER_SEQUENCE = re.compile(r"\d+(?: ?: ?\d+){2,}|\d+(?:\.\d+){2,}|\d{4}-\d\d-\d\d|\d\d?/\d\d?/\d{4}")
_FIRST_SIDE = r"(?:\([^=()]*+\)|[^=,;])*+"
_EQUALS = r"(?<![<>!])="
# One chain of equations, and no list of them. Its last side is the result.
_WORKED = re.compile(rf"(?!.*\b(?:or|and)\b){_FIRST_SIDE}(?:{_EQUALS}[^=,;]*+)*{_EQUALS} ?([^=]++)")
# The 5 of 2x + 1 = 5 is no result. Some letters are more often units.
_UNSOLVED = re.compile(r"\d ?[a-fknp-ru-z](?![a-z(])(?! [\d$])|(?<![a-z\\])[a-z](?:\^\{\d\})? ?[-+] ?\d(?![^(]*\))")
_BARE_LIST = re.compile(r"[^(\[{,]+,.+")
# What pandas and spreadsheets write for a missing value.
NO_VALUE = re.compile(r"(?i)nan|#?n/a|#[a-z/0]+[!?]|\W*")
_NEEDLESS_SPACE = re.compile(r"(?<!\d) | (?!\d)")


def grade(question: str, reply: str, references: list[Reference]) -> ItemScore:
    shown = None
    readings = [reading for reference in references for reading in _readings(reference)]
    for reference in readings:
        answers = list(dict.fromkeys(finding.final_answers(reply, in_words=is_in_words(reference))))
        shown = ", ".join(answers) or shown
        if answers and _all_match(reference, list(map(tidy, answers)), question):
            return verdict(shown, right=True)
    return verdict(shown)


@lru_cache(maxsize=1024, typed=True)
def _readings(reference: Reference) -> list[str]:
    """A worked solution states its answer, or ends in it. Anything else is the answer itself."""
    if not isinstance(reference, str):
        return [tidy(format(Decimal(repr(reference)), "f"))]
    stated = ", ".join(finding.stated_answers(reference))
    if stated:
        texts = [stated]
    else:
        texts = [re.sub(r"\$\s*\n\s*\$", "$, $", reference)]
        if finding.is_prose(reference):
            texts.append(", ".join(finding.final_answers(reference)))
    readings = [text for text in map(tidy, texts) if not NO_VALUE.fullmatch(text)]
    if not readings:
        raise BadReference("its reference holds no answer that can be parsed")
    return readings


def is_in_words(reference: str) -> bool:
    return bool(_CHOICE.fullmatch(reference) or (_WORDS.fullmatch(reference) and not _PRODUCT.fullmatch(reference)))


def _all_match(reference: str, answers: list[str], question: str) -> bool:
    """Several answers are right as several forms of the reference, or as its whole list. So guesses earn nothing."""
    if all(matches(reference, answer, question) for answer in answers):
        return True
    is_list = 1 < len(answers) <= _LONGEST_LIST and not is_in_words(reference)
    return is_list and matches(reference, ", ".join(answers), question)


def matches(reference: str, answer: str, question: str) -> bool:
    if _NEEDLESS_SPACE.sub("", reference) == _NEEDLESS_SPACE.sub("", answer):
        return True
    if "=" not in reference:
        worked = _WORKED.fullmatch(answer)
        if worked and worked[1].count("{") == worked[1].count("}"):
            return not _UNSOLVED.search(answer.partition("=")[0]) and matches(reference, worked[1], question)
    choice = _CHOICE.fullmatch(reference)
    if choice:
        return choices(answer) == {(choice[1] or choice[2]).upper()}
    if is_in_words(reference):
        return _letters(reference) == _letters(EXPLANATION.sub("", answer))
    reference, answer = _LABEL.sub("", reference), _LABEL.sub("", answer)
    if _NUMBER_SEQUENCE.fullmatch(reference) or _NUMBER_SEQUENCE.fullmatch(answer):
        return re.sub(r"\b0+| ", "", reference) == re.sub(r"\b0+| ", "", answer)
    if _BARE_LIST.fullmatch(reference) and re.fullmatch(r"\([^()]*,[^()]*\)", answer):
        reference = f"({reference})"  # The answer has an order, so the reference's counts.
    reference_time, answer_time = _time(reference), _time(answer)
    if reference_time and answer_time:
        return _same_time(reference_time, answer_time)
    only_time = reference_time or answer_time
    if only_time and not _may_be_ratio(only_time):
        return False
    return _same_quantity(reference, answer, question)


def _same_quantity(reference: str, answer: str, question: str) -> bool:
    expected, given = quantities(reference, answer)
    if given.altered and not expected.altered:
        return False
    if any(algebra.equal(expected.value, given.value, ratio) for ratio in unit_ratios(expected, given, question)):
        return True
    # What was taken for a unit may be a variable.
    is_unsure = algebra.has_variable(expected.value) != algebra.has_variable(given.value)
    return is_unsure and algebra.equal(reference, answer)


def choices(answer: str) -> set[str]:
    """The letters of the options that it picks."""
    first = _CHOSEN.match(answer)
    if not first:
        return set()
    rest = re.split(r"\b(?:because|since|not)\b", answer[first.end() :])[0]
    if len(re.findall(r" [A-J]\. ", rest)) > 1:  # It lists the options.
        return set()
    letters: set[str] = set()
    for mention in (first, *_OTHER_CHOICE.finditer(rest)):
        letters.update(letter.upper() for letter in mention.groups() if letter)
    return letters


def _letters(text: str) -> str:
    return re.sub(r"\\cdot|^(?:an?|the) |[\s,.!'\"-]", "", text.casefold())


class _Time(NamedTuple):
    hour: int
    """As it is written."""
    minutes: str
    """Two digits, or empty."""
    half: str
    """The a or p of a.m. or p.m., or empty."""

    @property
    def hour_of_day(self) -> int:
        if self.half == "a":
            return self.hour % 12
        if self.half == "p":
            return self.hour % 12 + 12
        return self.hour


def _time(text: str) -> _Time | None:
    match = _CLOCK.fullmatch(text)
    if not match:
        return None
    hour, minutes, half = match.groups("")
    if not minutes and not half:
        return None
    return _Time(int(hour), minutes, half.lower())


def _same_time(one: _Time, other: _Time) -> bool:
    if (one.minutes or "00") != (other.minutes or "00"):
        return False
    if one.half and other.half:
        return one.hour_of_day == other.hour_of_day
    return one.hour_of_day == other.hour_of_day or one.hour == other.hour


def _may_be_ratio(time: _Time) -> bool:
    """3:10 may stand for 3/10. As a ratio, 4:30 would be written 2:15."""
    return not time.half and not time.minutes.startswith("0") and gcd(time.hour, int(time.minutes)) == 1
