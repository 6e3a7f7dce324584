"""What stands around a number: its unit, its base, and words that change its value."""

import re
from collections import Counter
from dataclasses import dataclass, field
from fractions import Fraction

from rewardserve.rewards.rules.math.unit_names import ALTERING, FIRST_CHINESE, POWER_AFTER, POWER_BEFORE, SCALES, UNITS

_CHINESE_NAMES = [name for name in (*SCALES, *UNITS, *POWER_BEFORE) if name >= FIRST_CHINESE]
_CHINESE = "|".join(sorted(_CHINESE_NAMES, key=len)[::-1])  # The longest first.
# One word or sign of a unit. The group is an exponent.
_TOKEN = re.compile(rf"{_CHINESE}|°[CF]\b|[°$¢€£¥₹/]|\^\{{(-?\d)\}}|\\[a-z]+|[一-鿿]|[^\W\d_一-鿿]+")
_MONEY = re.compile(r"(?:\A|(?<=[-= ]))\\?([$€£¥₹]) ?")
_IN_BASE = re.compile(r"\(?(\d[\dA-F.]*+)\)? ?(?:_ ?\{? ?|\(?base )(\d++) ?[})]?")
_NAME = r"(?:[^=]{1,40}= ?)?"
_CONSTANT = (
    r"(?:[-+\d.,()]|/(?! ?[^\W\d])| (?=[-+\d\\({])"
    r"|\\(?:frac|sqrt|pi|times|cdot|approx)(?![a-z])|[{}]|\^\{-?\d++\}| (?=[})]))++"
)
_UNIT_IN_BRACKETS = re.compile(r" \(([^\W\d_]{2}[^\d()]*+)\)$")
_ASKS_FOR_SCALE = re.compile(
    r"(?i)(?:\bhow many |\bin (?=\w+s\b)|\bnumber of |多少|几)(dozen|hundred|thousand|million|billion|trillion|万|亿)"
)
_TEMPERATURE = re.compile(r"(?i)(?:° ?|degrees? )(c|f|celsius|fahrenheit)\b")
_ASKS_FOR_BASE = re.compile(r"(?i)\b(?:base|binary|octal|hexadecimal)\b|进制|\d_\{?\d")
_LONGEST_SYMBOL = 2
_SUM = re.compile(r"[\d})] ?[-+]")
_WITH_TAIL = re.compile(rf"({_NAME}{_CONSTANT}) ?((?:[^\W\d_]|[°¢€/ '.-]|\\cdot|\^\{{-?\d\}})++)")


@dataclass(frozen=True)
class Quantity:
    value: str
    size: Fraction = Fraction(1)
    """Its unit's size, measured in the first unit of each kind."""
    scale: Fraction = Fraction(1)
    kinds: Counter[str] = field(default_factory=Counter)
    """The power of each kind in its unit. A speed has length 1 and time -1."""
    things: frozenset[str] = frozenset()
    """Words that are no unit that we know, such as apples."""
    altered: bool = False
    """Whether words such as "or more" follow."""
    base: int | None = None
    first_unit: tuple[str, Fraction] | None = None


def is_unit_word(word: str) -> bool:
    """Whether, after a number in prose, it is part of the answer."""
    return any(_look_up(word, names) for names in (UNITS, SCALES, POWER_BEFORE, POWER_AFTER))


def quantities(one: str, other: str) -> tuple[Quantity, Quantity]:
    """The m of 5m is a variable, unless the other side has a unit."""
    first = _quantity(one, has_unit=False)
    second = _quantity(other, has_unit=False)
    if bool(first.kinds) == bool(second.kinds):
        return first, second
    return _quantity(one, has_unit=True), _quantity(other, has_unit=True)


def _quantity(text: str, has_unit: bool) -> Quantity:
    in_base = _IN_BASE.fullmatch(text)
    if in_base:
        return Quantity(in_base[1], base=int(in_base[2]))
    currency = _MONEY.search(text)
    text = _MONEY.sub("", text)
    text = _UNIT_IN_BRACKETS.sub(r" \1", text)
    value, tail = _value_and_tail(text, has_unit)
    tail = _TEMPERATURE.sub(lambda match: "°" + match[1][0].upper(), tail)
    tail = tail.replace(r"\cdot", " ").replace("mph", "mi/h").replace("kph", "km/h")
    if currency and not re.search("dollar|USD", tail):
        tail = f"{currency[1]} {tail}"
    return _with_unit(value.strip(), tail)


def _value_and_tail(text: str, has_unit: bool) -> tuple[str, str]:
    """The tail is the unit or the words after the value. It is empty if there are none."""
    match = _WITH_TAIL.fullmatch(text)
    if not match:
        return text, ""
    value, tail = match.groups()
    apart = match.end(1) < match.start(2)
    letter_is_unit = (apart or has_unit) and not _SUM.search(value)
    if _is_tail(tail, apart, letter_is_unit):
        return value, tail
    return text, ""


def unit_ratios(expected: Quantity, given: Quantity, question: str) -> list[Fraction]:
    """What the given value may be multiplied by to equal the expected. Empty if their units differ in kind."""
    if given.base not in (None, expected.base or 10) and (expected.base or not _ASKS_FOR_BASE.search(question)):
        return []
    scales = [given.scale / expected.scale]
    if given.scale != expected.scale:
        asked = _ASKS_FOR_SCALE.search(question)
        if asked and {given.scale, expected.scale} == {1, Fraction(SCALES[asked[1].lower()])}:
            scales.append(Fraction(1))  # To "how many dozen", the answer "2 dozen" is 2.
    if not (expected.kinds or expected.things) or not (given.kinds or given.things):
        return scales  # The question names the unit, so one side may leave it out.
    if expected.kinds == given.kinds and (expected.kinds or expected.things & given.things):
        return [scale * given.size / expected.size for scale in scales]
    # A rate's second half, as in dollars a day, may be left out too.
    only_one_is_rate = bool(-expected.kinds) != bool(-given.kinds)  # A Counter's minus keeps its negative powers.
    if only_one_is_rate and expected.first_unit == given.first_unit and +expected.kinds == +given.kinds:
        return scales
    return []


def _is_tail(tail: str, apart: bool, letter_is_unit: bool) -> bool:
    """Letters are variables, unless they are a unit that we know or a word that stands apart."""
    first = _TOKEN.search(tail.lstrip("/ "))
    if not first:
        return False
    word = first[0]
    if not word.isascii():
        return word >= FIRST_CHINESE or word in UNITS
    if is_unit_word(word):
        return len(word) > 1 or letter_is_unit or tail[1:2] == "/"
    return apart and len(word) > 1 and bool(re.search("[aeiou]", word)) and word not in ("ab", "abc", "ax")


def _with_unit(value: str, tail: str) -> Quantity:
    scale = Fraction(1)
    things: set[str] = set()
    altered = False
    units: list[tuple[str, int]] = []  # Each with its exponent.
    sign = 1  # -1 after "per".
    power = 1  # For the next unit, as after "square".
    for token in _TOKEN.finditer(tail):
        word, written_power = token[0], token[1]
        scale_name = _look_up(word, SCALES)
        unit_name = _look_up(word, UNITS)
        if word in ("/", "per", "a", "an", "each", "每"):
            sign = -1
        elif scale_name:
            scale *= Fraction(SCALES[scale_name])
        elif word in POWER_BEFORE:
            power = POWER_BEFORE[word]
        elif (written_power or word in POWER_AFTER) and (units or things):
            if units:
                name, exponent = units[-1]
                units[-1] = name, exponent * int(written_power or POWER_AFTER[word])
        elif unit_name:
            units.append((unit_name, sign * power))
            power = 1
        else:
            things.add(word.lower().rstrip("es"))
            altered = altered or bool(ALTERING.fullmatch(word.lower()))
    size, kinds = _size_and_kinds(units)
    first_unit = UNITS[units[0][0]] if units else None
    return Quantity(value, size, scale, kinds, frozenset(things), altered, first_unit=first_unit)


def _size_and_kinds(units: list[tuple[str, int]]) -> tuple[Fraction, Counter[str]]:
    size = Fraction(1)
    kinds: Counter[str] = Counter()
    for name, exponent in units:
        kind, unit_size = UNITS[name]
        kinds[kind] += exponent
        size *= unit_size**exponent
    return size, kinds


def _look_up(word: str, names: dict[str, int] | dict[str, str] | dict[str, tuple[str, Fraction]]) -> str | None:
    """A symbol's case counts, as in mW and MW, and a word's does not."""
    spellings = [word]
    if len(word) > _LONGEST_SYMBOL:
        spellings += [word.lower(), word.lower().removesuffix("s")]
    return next((spelling for spelling in spellings if spelling in names), None)
