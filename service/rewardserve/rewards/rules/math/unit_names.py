"""The units and the scale words that we know."""

import re
from fractions import Fraction

FIRST_CHINESE = "一"
"""A word that sorts at or after this character is taken for Chinese."""

SCALES = {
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
    "speed": {"mph kph": "1"},  # Only to be found in prose: they are read as mi/h and km/h.
    "calories": {"cal calorie": "1", "kcal": "1e3"},
    "amperes": {"amp ampere": "1", "mA": "1e-3"},
    "sterling": {"£": "1"},
    "rupees": {"₹ rupee": "1"},
}
_WITH_PREFIXES = {"N": "newton", "J": "joule", "W": "watt", "V": "volt", "Hz": "hertz", "Ω": "ohm", "Pa": "pascal"}
_WITH_PREFIXES |= {"eV": "electronvolt", "mol": "mole"}
_KINDS |= {
    name: {
        f"{sign} {name}": "1",
        f"m{sign}": "1e-3",
        f"k{sign} kilo{name}": "1e3",
        f"M{sign}": "1e6",
        f"G{sign}": "1e9",
    }
    for sign, name in _WITH_PREFIXES.items()
}


def _by_name() -> dict[str, tuple[str, Fraction]]:
    table: dict[str, tuple[str, Fraction]] = {}
    for kind, units in _KINDS.items():
        for names, size in units.items():
            table |= dict.fromkeys(names.split(), (kind, Fraction(size)))
    return table


UNITS = _by_name()
"""Each unit's kind and size."""
POWER_BEFORE = {"square": 2, "sq": 2, "平方": 2, "cubic": 3, "cu": 3, "立方": 3}
POWER_AFTER = {"squared": 2, "cubed": 3}
# After a number, each of these makes it another number, or one of several.
ALTERING = re.compile(
    "or|not|than|maybe|perhaps|possibly|plus|minus|over|divided|factorial|root|squared|cubed|power|halved|doubled|half"
    "|third|negative|zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|wrong|incorrect|most|least|多|半"
)
