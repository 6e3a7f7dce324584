"""What stands around a number: its unit, its base, and words that change its value."""

import re
from collections import Counter
from dataclasses import dataclass, field
from fractions import Fraction

_SCALES = {
    "dozen": "12",
    "hundred": "1e2",
    "thousand": "1e3",
    "million": "1e6",
    "billion": "1e9",
    "trillion": "1e12",
    "lakh": "1e5",
    "crore": "1e7",
    "百": "1e2",
    "千": "1e3",
    "万": "1e4",
    "百万": "1e6",
    "千万": "1e7",
    "亿": "1e8",
    "halves": "1/2",
    "thirds": "1/3",
    "fourths": "1/4",
    "fifths": "1/5",
    "sixths": "1/6",
    "sevenths": "1/7",
    "eighths": "1/8",
    "ninths": "1/9",
    "tenths": "1e-1",
    "hundredths": "1e-2",
    "thousandths": "1e-3",
}
# For each kind of quantity: its units' names, and their sizes.
_KINDS = {
    "length": {
        "m meter metre 米": "1",
        "cm centimeter centimetre 厘米": "1e-2",
        "dm decimeter 分米": "1e-1",
        "mm millimeter millimetre 毫米": "1e-3",
        "km kilometer kilometre 千米 公里": "1e3",
        "μm micron micrometer": "1e-6",
        "nm nanometer": "1e-9",
        "in inch inches": "0.0254",
        "ft foot feet": "0.3048",
        "yd yard": "0.9144",
        "mi mile": "1609.344",
    },
    "mass": {
        "g gram 克": "1",
        "kg kilogram kilo 千克 公斤": "1e3",
        "mg milligram": "1e-3",
        "ton tonne 吨": "1e6",
        "lb pound": "453.59237",
        "oz ounce": "28.349523125",
    },
    "time": {
        "s sec second 秒": "1",
        "ms millisecond": "1e-3",
        "μs microsecond": "1e-6",
        "ns nanosecond": "1e-9",
        "min minute 分钟": "60",
        "h hr hour 小时": "3600",
        "day 天": "86400",
        "week 周": "604800",
    },
    "months": {"month": "1", "yr year 年": "12"},
    "volume": {"L l liter litre 升": "1", "mL ml milliliter 毫升": "1e-3", "gal gallon": "3.785411784"},
    "data": {"Mb megabit": "1/8", "kB KB kilobyte": "1e-3", "MB megabyte": "1", "GB gigabyte": "1e3", "TB": "1e6"},
    "dollars": {"$ dollar USD": "1", "¢ cent": "1e-2"},
    "euros": {"€ euro": "1"},
    "yuan": {"¥ yuan 元": "1"},
    "degrees": {"° deg degree 度": "1"},
    "radians": {"rad radian": "1"},
    "celsius": {"°C celsius": "1"},
    "fahrenheit": {"°F fahrenheit": "1"},
    "kelvin": {"K kelvin": "1"},
    "miles an hour": {"mph": "1"},
    **{
        name: {f"{symbol} {name}": "1", f"m{symbol}": "1e-3", f"k{symbol} kilo{name}": "1e3"}
        | {f"M{symbol}": "1e6", f"G{symbol}": "1e9"}
        for symbol, name in [
            *[("N", "newton"), ("J", "joule"), ("W", "watt"), ("V", "volt"), ("Hz", "hertz"), ("Ω", "ohm")],
            *[("Pa", "pascal"), ("eV", "electronvolt"), ("mol", "mole")],
        ]
    },
}
_UNITS = {
    name: (kind, Fraction(size))
    for kind, units in _KINDS.items()
    for names, size in units.items()
    for name in names.split()
}
_POWER_BEFORE = {"square": 2, "sq": 2, "平方": 2, "cubic": 3, "cu": 3, "立方": 3}
_POWER_AFTER = {"squared": 2, "cubed": 3}
# After a number, each of these makes it another number, or one of several.
_ALTERING = frozenset(
    [
        "or",
        "not",
        "than",
        "maybe",
        "perhaps",
        "possibly",
        "plus",
        "minus",
        "over",
        "divided",
        "factorial",
        "root",
        "squared",
        "cubed",
        "power",
        "halved",
        "doubled",
        "half",
        "third",
        "negative",
        "zero",
        "one",
        "two",
        "three",
        "four",
        "five",
        "six",
        "seven",
        "eight",
        "nine",
        "ten",
        "eleven",
        "twelve",
        "多",
        "半",
    ]
)

_CHINESE = "|".join(sorted((name for name in (*_SCALES, *_UNITS, *_POWER_BEFORE) if name >= "一"), key=len)[::-1])
_TOKEN = re.compile(rf"{_CHINESE}|°[CF]\b|[°$¢€¥/]|\^\{{(-?\d)\}}|\\[a-z]+|[一-鿿]|[^\W\d_一-鿿]+")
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
_SUM = re.compile(r"[\d})] ?[-+]")
_WITH_TAIL = re.compile(rf"({_NAME}{_CONSTANT}) ?((?:[^\W\d_]|[°¢€/ '.-]|\\cdot|\^\{{-?\d\}})++)")


@dataclass(frozen=True)
class Quantity:
    value: str
    size: Fraction = Fraction(1)
    """Of its unit, in the first unit of each kind."""
    scale: Fraction = Fraction(1)
    kinds: Counter[str] = field(default_factory=Counter)
    """Each with its power."""
    things: frozenset[str] = frozenset()
    """Words that are no unit that we know, such as apples."""
    altered: bool = False
    first_unit: tuple[str, Fraction] | None = None


def is_unit_word(word: str) -> bool:
    """Whether, after a number in prose, it is part of the answer."""
    return any(_look_up(word, names) for names in (_UNITS, _SCALES, _POWER_BEFORE, _POWER_AFTER))


def quantities(one: str, other: str) -> tuple[Quantity, Quantity]:
    """The m of 5m is a variable, unless the other side has a unit."""
    first, second = _quantity(one, False), _quantity(other, False)
    if bool(first.kinds) == bool(second.kinds):
        return first, second
    return _quantity(one, True), _quantity(other, True)


def _quantity(text: str, has_unit: bool) -> Quantity:
    if found := _IN_BASE.fullmatch(text):
        return Quantity(found[1], kinds=Counter([f"base {found[2]}"]))
    signs, text = _MONEY.findall(text)[:1], _MONEY.sub("", text)
    value, tail = (text := _UNIT_IN_BRACKETS.sub(r" \1", text)), ""
    if found := _WITH_TAIL.fullmatch(text):
        apart = found.end(1) < found.start(2)
        if _is_tail(found[2], apart, letter_is_unit=(apart or has_unit) and not _SUM.search(found[1])):
            value, tail = found.groups()
    tail = re.sub(
        r"(?i)(?:° ?|degrees? )(?:([CF])\b|(?=celsius|fahrenheit))", lambda m: f"°{m[1]}" if m[1] else "", tail
    )
    tail = tail.replace(r"\cdot", " ")
    if signs and not re.search("dollar|USD", tail):
        tail = f"{signs[0]} {tail}"
    return _with_unit(value.strip(), tail)


def asked_scale(question: str) -> Fraction:
    """To "how many dozen", the answer "2 dozen" is 2."""
    found = _ASKS_FOR_SCALE.search(question)
    return Fraction(_SCALES[found[1].lower()]) if found else Fraction(1)


def unit_ratios(expected: Quantity, given: Quantity, asked: Fraction) -> list[Fraction]:
    """What the given value may be multiplied by to equal the expected. None if their units differ in kind."""
    scales = [given.scale / expected.scale]
    if asked != 1 and {given.scale, expected.scale} == {1, asked}:
        scales.append(Fraction(1))
    if not (expected.kinds or expected.things) or not (given.kinds or given.things):
        return scales  # The question names the unit, so one side may leave it out.
    if expected.kinds == given.kinds and (expected.kinds or expected.things & given.things):
        return [scale * given.size / expected.size for scale in scales]
    # A rate's second half, as in dollars a day, may be left out too.
    same_but_for_rate = expected.first_unit == given.first_unit and bool(-expected.kinds) != bool(-given.kinds)
    return scales if same_but_for_rate and +expected.kinds == +given.kinds else []


def _is_tail(tail: str, apart: bool, letter_is_unit: bool) -> bool:
    """Letters are variables, unless they are a unit that we know or a word that stands apart."""
    if not (first := _TOKEN.search(tail.lstrip("/ "))):
        return False
    word = first[0]
    if not word.isascii():
        return word >= "一" or word in _UNITS
    if is_unit_word(word):
        return len(word) > 1 or letter_is_unit or tail[1:2] == "/"
    return apart and len(word) > 1 and bool(re.search("[aeiou]", word)) and word not in ("ab", "abc", "ax")


def _with_unit(value: str, tail: str) -> Quantity:
    scale, things, altered = Fraction(1), set[str](), False
    units: list[tuple[str, int]] = []
    sign = power = 1
    for token in _TOKEN.finditer(tail):
        word = token[0]
        if word in ("/", "per", "a", "an", "each", "每"):
            sign = -1
        elif name := _look_up(word, _SCALES):
            scale *= Fraction(_SCALES[name])
        elif word in _POWER_BEFORE:
            power = _POWER_BEFORE[word]
        elif (token[1] or word in _POWER_AFTER) and (units or things):
            after = int(token[1] or _POWER_AFTER[word])
            units[-1:] = [(name, exponent * after) for name, exponent in units[-1:]]
        elif name := _look_up(word, _UNITS):
            units.append((name, sign * power))
            power = 1
        else:
            things.add(word.lower().rstrip("es"))
            altered = altered or word.lower() in _ALTERING
    size, kinds = Fraction(1), Counter[str]()
    for name, exponent in units:
        kind, unit_size = _UNITS[name]
        kinds[kind] += exponent
        size *= unit_size**exponent
    return Quantity(value, size, scale, kinds, frozenset(things), altered, _UNITS[units[0][0]] if units else None)


def _look_up(word: str, names: dict[str, int] | dict[str, str] | dict[str, tuple[str, Fraction]]) -> str | None:
    """A symbol's case counts, as in mW and MW, and a word's does not."""
    spellings = [word] if len(word) < 3 else [word, word.lower(), word.lower().removesuffix("s")]
    return next((spelling for spelling in spellings if spelling in names), None)
