"""The many ways to type mathematics, as one plain LaTeX."""

import re
import unicodedata
from collections.abc import Callable

_SYMBOLS = str.maketrans(
    {
        **dict.fromkeys("−–—", "-"),
        **dict.fromkeys("×✕", r"\times "),
        **dict.fromkeys("·⋅", r"\cdot "),
        **dict.fromkeys("º˚", "°"),
        "÷": r"\div ",
        "π": r"\pi ",
        "∞": r"\infty ",
        "±": r"\pm ",
        "≈": r"\approx ",
        "∪": r"\cup ",
        "≤": r"\le ",
        "≥": r"\ge ",
        "≠": r"\ne ",
        "∈": r"\in ",
        "∅": r"\emptyset ",
        "θ": r"\theta ",
        "√": r"\sqrt ",
        "∛": r"\sqrt[3] ",
        "、": ",",
        "或": ",",
        "。": ".",
        "`": "",
    }
)
_PARENTHESES = r"\(((?:[^()]++|\([^()]*+\))*+)\)"
_NUMERAL = r"\d++(?:\.\d++)?"
_TEXT = r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|it)|mbox)\s*"
IN_BRACES = r"(?:[^{}]++|\{(?:[^{}]++|\{[^{}]*+\})*+\})*+"
FUNCTIONS = "sqrt|arcsin|arccos|arctan|sin|cos|tan|cot|log|ln|exp"


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("−", "-").replace("⁄", "}{")


def _repeating(decimal: re.Match[str]) -> str:
    """A repeating decimal as a fraction."""
    whole, fixed, repeated = decimal.groups()
    numerator = int(whole + fixed + repeated) - int(f"0{whole}{fixed}")
    denominator = "9" * len(repeated) + "0" * len(fixed)
    return rf"\frac{{{numerator}}}{{{denominator}}}"


_Rewrites = list[tuple[re.Pattern[str], str | Callable[[re.Match[str]], str]]]


def _compiled(*rewrites: tuple[str, str | Callable[[re.Match[str]], str]]) -> _Rewrites:
    return [(re.compile(pattern), replacement) for pattern, replacement in rewrites]


# Unicode's own normal form would turn 2³ into 23.
_BEFORE_NORMAL_FORM = _compiled(
    ("[⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻ⁿ]+", lambda match: f"^{{{_plain(match[0])}}}"),
    ("[₀-₉]+", lambda match: f"_{{{_plain(match[0])}}}"),
    ("[¼-¾⅐-⅞]", lambda match: rf"\frac{{{_plain(match[0])}}}"),
)
# Markup that changes only how mathematics looks: emphasis, delimiters, spacing and fonts.
_MARKUP = _compiled(
    (r"\A\s*(\*\*?|__)(.*)\1[\s.]*\Z", r"\2"),
    (r"(?<![\\\d])\$(?=-?\d[^$]*+\Z)", r"\\$"),  # A sign that nothing closes is money.
    (r"(?<!\\)(?:\$|\\[()\[\]])|\\(?:left|right)(?![a-z])\.?|\\[bB]igg?[lr]?|\\displaystyle", ""),
    (r"(?<=\d)(?:, ?\\! ?|\{,\}|\\,|\\ )(?=\d{3}(?!\d))", ""),  # A separator of thousands.
    (r"(?<=\d)\{,\}(?=\d)", "."),  # A decimal comma.
    (r"\\!", ""),
    (r"(?<!\\)\\[,;: ]|\\q?quad|~", " "),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\(?:boxed|fbox|mathbf|boldsymbol|bm|operatorname)\s*(?=\{)", r"\\text"),
    (rf"{_TEXT}\{{({IN_BRACES})\}}", r" \1 "),
    (rf"{_TEXT}\{{([^{{}}]*+)\}}", r" \1 "),  # One inside another.
    (r"\s+", " "),
    (r"\^ ?(?:\\circ|\{ ?\\circ ?\})|\\degree", "°"),
    (r"(?<=\d) ?(?:\^ ?\{? ?(?:st|nd|rd|th)\b(?: ?\})?|(?:st|nd|rd|th)\b)", ""),  # 3rd is 3.
    (r" ?(?:\\?%|\bper ?cent\b)", r"\\%"),
    (r"\A[ :]+|(?<!\.)[ .,;]+\Z", ""),
)
# Mathematics as it is typed in plain text, turned into LaTeX.
_TYPED = _compiled(
    (r"\A(?:negative|minus) ", "-"),
    (r"\A(?:\\approx|=|(?:about|approximately)\b) ?", ""),
    (r"(?i)(?<![a-z\\])inf(?:inity)?\b", r"\\infty "),
    (r"(?<![A-Za-z\\])pi\b", r"\\pi "),
    (rf"(?<![A-Za-z\\])({FUNCTIONS})(?= ?[(\d{{])", r"\\\1"),
    # Separators of thousands. In brackets, as in (1,200), a comma may part two numbers.
    (r"(?<![\d.,(\[])(?<![(\[]-)[1-9]\d{0,2}(?:,\d{3})++(?![\d)\]]|,\d)", lambda match: match[0].replace(",", "")),
    (r"(?<![\d.])[1-9]\d{0,2}(?: \d{3})++(?![\d/])", lambda match: match[0].replace(" ", "")),
    (r"(?<![\w.])\.(?=\d)", "0."),
    (r"(\d*+)\.(\d*+) ?\\(?:overline|bar) ?\{(\d++)\}", _repeating),
    (r"(?<![\w.])(\d++(?:\.\d*+)?)[eE]([-+]?\d++)(?![\w.])", r"\1\\times 10^{\2}"),  # 1.5e3.
    (r"(?<=\d) ?[xX] ?(?=10 ?\^)", r"\\times "),
    (r"\*\*", "^"),
    (rf"\^ ?([-+]?{_NUMERAL})", r"^{\1}"),
    (r"(?<=[a-zA-Z])_(\d++)", r"_{\1}"),
    (rf"\^ ?{_PARENTHESES}", r"^{\1}"),
    (rf"(\\sqrt(?:\[\d\])?) ?({_NUMERAL})", r"\1{\2}"),
    (rf"(\\sqrt(?:\[\d\])?) ?{_PARENTHESES}", r"\1{\2}"),
    (r"(?<![\w./])(\d++) (?:and )?(\d++)/(\d++)", r"\1\\frac{\2}{\3}"),  # A mixed number.
    (r"(?<=\d) and a half\b", r"\\frac{1}{2}"),
    (r"\s+", " "),
)


def tidy(text: str) -> str:
    if text.isascii() and text.isdigit():
        return text
    if not text.isascii():
        text = _rewritten(text, _BEFORE_NORMAL_FORM).translate(_SYMBOLS)
        text = unicodedata.normalize("NFKC", text)
    text = _rewritten(text, _MARKUP)
    return _rewritten(text, _TYPED).strip()


def _rewritten(text: str, rewrites: _Rewrites) -> str:
    for pattern, replacement in rewrites:
        text = pattern.sub(replacement, text)
    return text
