"""An answer against a reference. The reference's form says how both are read."""

import re
from decimal import Decimal
from functools import lru_cache
from math import gcd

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
_OTHER_CHOICE = re.compile(r"\b(?:or|maybe|perhaps|possibly) \(?([A-J])\b|(?<![\w(])\(?([A-J])[):]|^\W*and ([A-J])\b")
_LABEL = re.compile(r"\A(?:\([A-J]\)|[A-J][:)]) (?=[-\d\\$(])")
_WORDS = re.compile(r"[^\W\d_]{2,}(?:[ '-][^\W\d_]+)*")
# Letters that are more likely multiplied than read: mgh, xy, abc.
_PRODUCT = re.compile(r"[b-df-hj-np-tv-zB-DF-HJ-NP-TV-Z ]+|[abcxyz ]+")
EXPLANATION = re.compile(r"[,;:(] ?(?!.*\b(?:or|maybe|perhaps)\b)\w+ \w+ \w.*| (?:because|since) .*")
_CLOCK = re.compile(r"([01]?\d|2[0-4])(?::([0-5]\d))? ?(?:([ap])\.? ?m\.?)?", re.IGNORECASE)
# Dates, versions and ratios of three terms look like arithmetic.
_NUMBER_SEQUENCE = re.compile(r"\d+(?: ?: ?\d+){2,}|\d+(?:\.\d+){2,}|\d{4}-\d\d-\d\d|\d\d?/\d\d?/\d{4}")
# One chain of equations, and no list of them. Its last side is the result.
_WORKED = re.compile(r"(?!.*\b(?:or|and)\b)(?:\([^=()]*+\)|[^=,;])*+(?:(?<![<>!])=[^=,;]*+)*(?<![<>!])= ?([^=]++)")
# The 5 of 2x + 1 = 5 is no result. Some letters are more often units.
_UNSOLVED = re.compile(r"\d ?[a-fknp-ru-z](?![a-z(])(?! [\d$])|(?<![a-z\\])[a-z](?:\^\{\d\})? ?[-+] ?\d(?![^(]*\))")
_BARE_LIST = re.compile(r"[^(\[{,]+,.+")
# What pandas and spreadsheets write for a missing value.
NO_VALUE = re.compile(r"(?i)nan|#?n/a|#[a-z/0]+[!?]|\W*")
_NEEDLESS_SPACE = re.compile(r"(?<!\d) | (?!\d)")


def grade(question: str, reply: str, references: list[Reference]) -> ItemScore:
    shown = None
    for reference in [reading for given in references for reading in _readings(given)]:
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
    texts = [", ".join(finding.stated_answers(reference))]
    if not texts[0]:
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
    worked = None if "=" in reference else _WORKED.fullmatch(answer)
    if worked and worked[1].count("{") == worked[1].count("}"):
        return not _UNSOLVED.search(answer.partition("=")[0]) and matches(reference, worked[1], question)
    if choice := _CHOICE.fullmatch(reference):
        return choices(answer) == {(choice[1] or choice[2]).upper()}
    if is_in_words(reference):
        return _letters(reference) == _letters(EXPLANATION.sub("", answer))
    reference, answer = _LABEL.sub("", reference), _LABEL.sub("", answer)
    if _NUMBER_SEQUENCE.fullmatch(reference) or _NUMBER_SEQUENCE.fullmatch(answer):
        return re.sub(r"\b0+| ", "", reference) == re.sub(r"\b0+| ", "", answer)
    if _BARE_LIST.fullmatch(reference) and re.fullmatch(r"\([^()]*,[^()]*\)", answer):
        reference = f"({reference})"  # The answer has an order, so the reference's counts.
    times = _time(reference), _time(answer)
    if times[0] and times[1]:
        return _same_time(times[0], times[1])
    if not all(map(_may_be_ratio, filter(None, times))):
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
    if not (first := _CHOSEN.match(answer)):
        return set()
    rest = re.split(r"\b(?:because|since|not)\b", answer[first.end() :])[0]
    if len(re.findall(r" [A-J]\. ", rest)) > 1:  # It lists the options.
        return set()
    named = [first, *_OTHER_CHOICE.finditer(rest)]
    return {letter.upper() for found in named for letter in found.groups() if letter}


def _letters(text: str) -> str:
    return re.sub(r"\\cdot|^(?:an?|the) |[\s,.!'\"-]", "", text.casefold())


def _time(text: str) -> re.Match[str] | None:
    found = _CLOCK.fullmatch(text)
    return found if found and (found[2] or found[3]) else None


def _same_time(one: re.Match[str], other: re.Match[str]) -> bool:
    def hour(time: re.Match[str]) -> int:
        return int(time[1]) % 12 + 12 * "ap".index(time[3].lower()) if time[3] else int(time[1])

    if (one[2] or "00") != (other[2] or "00"):
        return False
    if one[3] and other[3]:
        return hour(one) == hour(other)
    return hour(one) == hour(other) or int(one[1]) == int(other[1])


def _may_be_ratio(time: re.Match[str]) -> bool:
    """3:10 may stand for 3/10. 4:30 would be written 2:15."""
    return not time[3] and not time[2].startswith("0") and gcd(int(time[1]), int(time[2])) == 1
