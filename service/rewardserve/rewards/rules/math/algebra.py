"""Whether two expressions are equal. Math-Verify does the algebra, and we compare the numbers in it."""

import cmath
import logging
import random
import re
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import sympy
from latex2sympy2_extended import NormalizationConfig, latex2sympy, normalize_latex
from latex2sympy2_extended.latex2sympy2 import ConversionConfig
from math_verify import grader, verify

from rewardserve.errors import SetupError

_ROUNDED_DIGITS = 6
"""The fewest significant digits with which a decimal may stand for a value that it only rounds."""
_FLOAT_DIGITS = 15
_WORKING_DIGITS = 60
_NUMERAL = re.compile(r"[-+]?\d{1,200}(?:\.\d{0,200})?")
_COMMAND = re.compile(r"\\(?:begin|end)\{\w+\}|\\[a-zA-Z]+")
_AS_WRITTEN = NormalizationConfig(units=False, malformed_operators=True, boxed="none")
# The parser adds numbers that stand side by side, as for a mixed number, and drops what it does not understand.
_MISREAD = re.compile(r"\d \d|\d ?\\[lc]?dots|\\[lc]?dots ?\d|\d ?_|\\pmod|\d\^T|\d['\"]")
_IMPLIED_PRODUCT = re.compile(r"((?<![\w^_])(?<![\^_]\{)\d++|\)) ?(?=[(\[{]|\\(?:binom|gcd|lcm|lfloor|lceil))")
_FRACTION_OF_DIGITS = re.compile(r"\\frac ?(\d|\{[^{}]*+\}) ?(\d|\{[^{}]*+\})")
_TRIGONOMETRY = re.compile(r"\\(?:sin|cos|tan|cot|sec|csc)")
_solve_and_compare = grader.sympy_solve_and_compare


def prepare() -> None:
    """Only for a worker's process, since it changes Math-Verify there."""
    logging.disable()  # Math-Verify logs the text that it cannot compare.
    # It calls these for each pair of numbers or equations that it finds in sets, tuples, intervals and matrices.
    grader.sympy_numeric_eq = _equal_values
    grader.sympy_solve_and_compare = _same_solutions
    # This also builds the parser, which is not the first completion's doing.
    if equal(r"(1, 10^{-20})", r"(1, 10^{-21})") or not equal(r"\frac{x}{2}", "0.5x"):
        raise SetupError("this version of math-verify does not compare numbers as the rule needs")


def has_variable(text: str) -> bool:
    return bool(re.search("[a-zA-Z]", _COMMAND.sub("", text.rpartition("=")[2])))


def equal(expected: str, given: str, ratio: Fraction = Fraction(1)) -> bool:
    """Whether `expected` is `given` times `ratio`."""
    if _NUMERAL.fullmatch(expected) and _NUMERAL.fullmatch(given):
        one = Fraction(Decimal(expected))
        other = Fraction(Decimal(given)) * ratio
        if one == other or max(len(expected), len(given)) < _FLOAT_DIGITS:
            return one == other
    letters = set(_COMMAND.sub("", expected))
    by_case = any(letter.isupper() and letter.lower() in letters for letter in letters)
    pairs = product(_readings(expected, by_case), _readings(given, by_case))
    return any(_equal_readings(one, _times(other, ratio)) for one, other in pairs)


class Sampled(NamedTuple):
    subject: str
    """The y of y = 2x, or nothing."""
    value: complex


def sampled(text: str) -> Sampled | None:
    """An expression's value at one point that each variable's name fixes. Equal expressions agree there."""
    with suppress(Exception):  # It is no expression, or has no value there.
        [value] = _readings(text, False)
        subject = ""
        if isinstance(value, sympy.Eq) and value.lhs.is_Symbol and not value.rhs.has(value.lhs):
            subject = value.lhs.name
            value = value.rhs
        point = {symbol: sympy.Rational(0.5 + random.Random(symbol.name).random()) for symbol in value.free_symbols}
        number = complex(_exact(value).xreplace(point).evalf(_WORKING_DIGITS))
        if cmath.isfinite(number) and "i" not in map(str, point):
            return Sampled(subject, number)
    return None


def _equal_readings(expected: Any, given: Any) -> bool:
    if all(isinstance(value, sympy.Expr) and not value.is_Matrix and value.is_number for value in (expected, given)):
        with suppress(Exception):  # SymPy raises many types, which `verify` also takes for unequal.
            return _equal_values(expected, given)  # After this, Math-Verify would only simplify, slowly and in vain.
    return bool(verify(expected, given, timeout_seconds=None))  # The worker has a firmer limit.


def _times(value: Any, ratio: Fraction) -> Any:
    if ratio == 1:
        return value
    value = _last_side(value)
    if not isinstance(value, sympy.Expr):
        return None
    return _exact(value) * sympy.Rational(ratio)


@lru_cache(maxsize=2048)
def _readings(text: str, by_case: bool) -> list[Any]:
    """The text's value, or nothing if it cannot be read. "a ≈ b" has both sides' values, if a rounds to b."""
    exact, _, rounded = text.partition(r"\approx")
    if not rounded:
        return _parsed(text, by_case)
    if re.fullmatch(r"[^\d=]*", exact) and has_variable(exact):
        return _parsed(f"{exact}={rounded}", by_case)
    readings = _parsed(exact, by_case)
    rounded = rounded.strip()
    if not readings or not _NUMERAL.fullmatch(rounded):
        return []
    with suppress(TypeError, AttributeError):  # The left side may be no number.
        error = abs(_exact(_last_side(readings[0])) - sympy.Rational(rounded))
        if error < _last_place(Decimal(rounded)):
            return [*readings, *_parsed(rounded, by_case)]
    return []


def _last_side(value: Any) -> Any:
    if grader.is_equation(value):
        return grader.take_last_relation(value).rhs
    return value


def _with_braces(fraction: re.Match[str]) -> str:
    numerator = fraction[1].strip("{}")
    denominator = fraction[2].strip("{}")
    return rf"\frac{{{numerator}}}{{{denominator}}}"


def _parsed(text: str, by_case: bool) -> list[Any]:
    text = _FRACTION_OF_DIGITS.sub(_with_braces, text)
    if _MISREAD.search(text):
        return []
    text = _IMPLIED_PRODUCT.sub(r"\1\\cdot ", text).replace("°", r"^\circ ")
    latex = normalize_latex(text, _AS_WRITTEN)
    options = {
        "normalization_config": None,
        "conversion_config": ConversionConfig(lowercase_symbols=not by_case),
        "convert_degrees": bool(_TRIGONOMETRY.search(latex)),
    }
    try:
        value = latex2sympy(latex, is_real=not grader.should_treat_as_complex(latex), **options)
        if isinstance(value, sympy.Expr) and list(map(str, value.free_symbols)) == ["i"]:
            value = value.subs(value.free_symbols.pop(), sympy.I)
        if value.free_symbols:
            return [value]
        return [_last_side(value)]  # 3 * 24 = 72 is a calculation, so only its result counts.
    except Exception:  # The parser raises no narrower type.
        return []


def _equal_values(expected: Any, given: Any, *_: int) -> bool:
    """Math-Verify's own rounds to six places, so that all small numbers are equal. It tries algebra after this."""
    if isinstance(expected, sympy.MatrixBase | sympy.MatrixExpr):
        same_shape = expected.shape == getattr(given, "shape", None)
        return same_shape and all(map(_equal_values, sympy.Matrix(expected.doit()), sympy.Matrix(given.doit())))
    if not isinstance(expected, sympy.Expr) or not isinstance(given, sympy.Expr):
        return False
    # The question may say "in percent", so that one side leaves the sign out.
    bare = grader.get_pct_val(expected, expected), grader.get_pct_val(given, given)
    return _equal_numbers(expected, given) or (bare != (expected, given) and _equal_numbers(*bare))


def _equal_numbers(one: Any, other: Any) -> bool:
    exact_one, exact_other = _exact(one), _exact(other)
    if exact_one == exact_other:
        return not exact_one.has(sympy.zoo, sympy.nan)
    difference = exact_one - exact_other
    if not (difference.is_number and difference.is_finite):
        return bool(difference.free_symbols) and sympy.expand(difference) == 0
    error = abs(difference.evalf(_WORKING_DIGITS, maxn=4 * _WORKING_DIGITS))
    if not error.is_Number:
        return False
    # SymPy gives a zero that it cannot prove as a tiny number with no digit that it vouches for.
    if error == 0 or not error.is_comparable:
        return True
    return bool(error <= max(_tolerance(one, other), _tolerance(other, one)))


def _tolerance(written: Any, other: Any) -> Any:
    """How far a decimal may lie from the other value."""
    decimals = written.atoms(sympy.Float)
    if len(decimals) != 1 or written.atoms(sympy.Add):
        return 0
    digits = Decimal(str(decimals.pop())).normalize()
    count = len(digits.as_tuple().digits)
    size = abs(_exact(written).evalf(_WORKING_DIGITS))
    if count > _FLOAT_DIGITS and digits != digits.to_integral():  # A program printed it, with its own rounding.
        return size * sympy.Rational(1, 10**_FLOAT_DIGITS)
    if count < _ROUNDED_DIGITS or other.has(sympy.Float) or _exact(other).is_Integer:
        return 0
    return size * _last_place(digits) / abs(sympy.Rational(str(digits))) / 2


def _last_place(number: Decimal) -> Any:
    return sympy.Integer(10) ** int(number.as_tuple().exponent)


def _exact(value: Any) -> Any:
    return value.xreplace({number: sympy.Rational(str(number)) for number in value.atoms(sympy.Float)}).doit()


def _same_solutions(expected: Any, given: Any, *precision: int) -> bool:
    """To Math-Verify, any two equations with no real solution are the same."""
    if not isinstance(expected, sympy.Eq) or not isinstance(given, sympy.Eq):
        return False
    if expected.lhs.is_Symbol and given.lhs.is_Symbol and not expected.rhs.has(given.lhs):
        return False  # Their right sides have been compared, and solving them can take seconds.
    ratio = sympy.cancel(_exact(expected.lhs - expected.rhs) / _exact(given.lhs - given.rhs))
    if ratio.is_number:
        return bool(ratio.is_finite and ratio != 0)
    return bool(sympy.solve(expected, expected.free_symbols)) and _solve_and_compare(expected, given, *precision)
