"""Where the mathematics is in a text. An expression is found whole, with its unit, and never a part of it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from rewardserve.rewards.rules.math.notation import FUNCTIONS, IN_BRACES
from rewardserve.rewards.rules.math.units import is_unit_word

_GROUP = rf"\{{{IN_BRACES}\}}"
_CLOSING_DELIMITER = re.compile(r"\s*+(?:\$\$?|\\[)\]])")
_DELIMITED = (
    r"\$\$(?P<a>[^$]++)\$\$|\\\[(?P<b>(?:(?!\\[\[\]])\\?+.)++)\\\]|\\\((?P<c>(?:(?!\\[()])\\?+.)++)\\\)"
    # Of two prices, the second sign follows a space, or stands before a digit.
    r"|(?<![\\\d])\$(?!\d[^$\n]*+(?<= )\$)(?P<d>(?:[^$\\\n]|\\.)++)\$(?!\d)"
)
_ATOM = "|".join(
    [
        rf"\\(?:text\w*+|mathrm|mbox|operatorname|begin|end)\s*+{_GROUP}",
        r"\\[a-zA-Z]++|\\[\\{}%$,;! ]",
        r"(?<![a-zA-Z])\d++[a-zA-Z]{0,2}+(?![a-zA-Z])|\d++",
        rf"(?<![a-zA-Z])(?:(?:{FUNCTIONS})(?= ?[(\d])|pi\b)",
        r"(?<![a-zA-Z'’])(?![aAI] [a-z]{2}|I['’]|[ap]\.m\.)[a-zA-Z](?![a-zA-Z])",  # A letter that is no word.
        r"(?<![a-zA-Z])[a-zA-Z]{2,}+(?=[\d^_])\d*+|(?<=[a-zA-Z][-+*/^])[a-zA-Z]{2}\b",
        r"\.(?=\d)|[,;](?= ?[-\d\\($√a-z]|[A-Z])|:(?= ?\d)(?<=\d:)|(?<=\d) : (?=\d)|!(?= ?[-+*/=)}])",
        r"[-+*/^_=<>()\[\]{}|&%$€£¥₹°−–×·⋅÷±≈≤≥≠√∛π∞θ∪∈⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻₀-₉¼-¾⅐-⅞（）＝％]",
    ]
)
_DELIMITER = r"(?!\\[(\[]|\$\$|(?<![\\\d])\$[^$\n]++\$(?!\d)(?<![ \\]\$))"
_EXPRESSION = re.compile(
    rf"{_DELIMITED}|(?P<bare>(?:{_ATOM})(?:[ \t]*+{_DELIMITER}(?:{_ATOM}))*+)|[a-zA-Z]++", re.DOTALL
)
_HAS_VALUE = re.compile(r"[\dπ∞¼-¾⅐-⅞]|\\(?!text|q?quad|end|begin|boxed)[a-z]|\bpi\b|[a-zA-Z] ?[+^=] ?[a-zA-Z]")
_LEADING = re.compile(r"(?:[\s*_=,;:)\]}/^>&≈+]|\| |(?<=\n)- |--+|– |(?<=[a-zA-Z])-|[aAI] (?=[\d$]))*+")
_TRAILING = " \t*_=,;([{-+/"
_NAME_WITH_DIGITS = re.compile(r"[a-zA-Z]{2,}\d*")
_NEXT_WORD = re.compile(r"(?:\*\*)?(?:[ \t]*+/?|-)([a-zA-Zμ]++|[一-鿿]{1,4}|\\?%)(?:\^\{?-?\d\}?|[²³])?")
_TEXT_AFTER = re.compile(rf"(?:\s|\\[, ])*+\\(?:text|mathrm)\s*+{_GROUP}(?:\^\{{?\d\}}?)?")
_ALSO_OF_THE_VALUE = re.compile(
    r"(?i) (?:and a half|per ?cent|factorial|or (?:more|less|fewer|so)|[ap]\.m\.|[ap]m\b|in base \d+|base \d+"
    r"|(?:plus|minus|times|over|divided by|to the power of|root) \d+|degrees? (?:celsius|fahrenheit|[CF]\b))"
)
_SIGN_IN_WORDS = re.compile(
    r"\b(?:negative|minus|twice|(?:(?:square |cube )?root|half|third|square) of"
    r"|\d+ (?:plus|times|over|mod|divided by)) $"
)
# In "After day 3, 24 remain", the comma ends a clause.
_CLAUSE = re.compile(r"(?i)(?:^|[.!?] )(?:since|if|when|after|before|in|for|with|at|on|as|because|by)\b[^,.]*$")


class Span(NamedTuple):
    start: int
    end: int
    text: str


def expressions(text: str, start: int, end: int) -> Iterator[Span]:
    """In order, and as they are needed."""
    while found := _EXPRESSION.search(text, start, end):
        start = found.end()
        if found.lastgroup is None:  # A word.
            continue
        span = _trimmed(text, found) if found["bare"] else Span(*found.span(), found[found.lastgroup])
        if span and span.text.strip():
            span = with_unit(text, span)
            start = span.end
            yield span


def with_unit(text: str, span: Span) -> Span:
    """With what follows it and is part of the answer: 5 km, 5 million, 5 squared."""
    end = past_delimiter(text, span.end) if text[span.end - 1] == "}" else span.end
    unit = ""
    while length := _length_of_unit(text, end, first=not unit):
        unit += text[end : end + length].replace("**", "").replace("-", " ", text[end] == "-")
        end += length
    return Span(span.start, end, span.text + unit) if unit else span


def past_delimiter(text: str, place: int) -> int:
    """After the $ or the like that closes mathematics there, if one does."""
    closing = _CLOSING_DELIMITER.match(text, place, place + 9)
    return closing.end() if closing else place


def _length_of_unit(text: str, place: int, first: bool) -> int:
    if found := _ALSO_OF_THE_VALUE.match(text, place):
        return len(found[0])
    if found := _TEXT_AFTER.match(text, place):
        return len(found[0]) if is_unit_word(found[0].partition("{")[2].partition("}")[0].strip()) else 0
    if not (found := _NEXT_WORD.match(text, place)):
        return 0
    word, after = found[1], text[found.end() : found.end() + 12]
    if not word.isascii() and word >= "一":
        known = next((count for count in (4, 3, 2, 1) if len(word) >= count and is_unit_word(word[:count])), 0)
        return found.start(1) - place + known if known else 0
    if word == "per":
        return len(found[0]) if not first and is_unit_word("".join(re.findall(r"\w+", after)[:1])) else 0
    at_end = not re.match(r" +\w", after)
    if word in ("in", "second", "min") and not at_end:  # More often these are plain words.
        return 0
    is_plural = first and at_end and word.endswith("s") and len(word) > 3
    return len(found[0]) if word.endswith("%") or is_unit_word(word) or is_plural else 0


def _trimmed(text: str, found: re.Match[str]) -> Span | None:
    """Without the punctuation and the Markdown around it."""
    start, end = found.span()
    if leading := _LEADING.match(text, start, end):
        start = leading.end()
    before = text[max(0, start - 80) : start]
    comma = text.find(", ", start, end)
    if comma > 0 and _CLAUSE.search(before) and not re.search(r"[(\[{]", text[start:comma]):
        start = comma + len(", ")
    body = text[start:end].removesuffix(" |").rstrip(_TRAILING)
    if body.count("}") > body.count("{"):
        body = body.removesuffix("}").rstrip(_TRAILING)
    if body.count(")") + body.count("]") > body.count("(") + body.count("["):
        body = body.removesuffix(")").rstrip(_TRAILING)
    elif body.count("(") + body.count("[") > body.count(")") + body.count("]") and "(" in body:
        # A remark in brackets has begun.
        outside, _, inside = body.rpartition("(")
        if _HAS_VALUE.search(outside):
            body = outside.rstrip(_TRAILING)
        else:
            start, body = start + len(outside) + 1, inside
    body = re.sub(r"(?:,| ) ?[a-zA-Z]$" if text[start + len(body) :][:1] in ("'", "’") else r", ?[a-zA-Z]$", "", body)
    if not _HAS_VALUE.search(body) or _NAME_WITH_DIGITS.fullmatch(body):
        return None
    sign = _SIGN_IN_WORDS.search(before)
    return Span(start, start + len(body), (sign[0] if sign else "") + body)
