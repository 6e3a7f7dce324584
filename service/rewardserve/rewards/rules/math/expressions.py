"""Where the mathematics is in a text. An expression is found whole, with its unit, and never a part of it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from rewardserve.rewards.rules.math.notation import FUNCTIONS, IN_BRACES
from rewardserve.rewards.rules.math.unit_names import FIRST_CHINESE
from rewardserve.rewards.rules.math.units import is_unit_word

_GROUP = rf"\{{{IN_BRACES}\}}"
_CLOSING_DELIMITER = re.compile(r"\s*+(?:\$\$?|\\[)\]])")
_LONGEST_CLOSING = 9  # Characters, with the spacing before the delimiter.
_DELIMITED = "|".join(
    [
        r"\$\$(?P<a>[^$]++)\$\$",
        r"\\\[(?P<b>(?:(?!\\[\[\]])\\?+.)++)\\\]",
        r"\\\((?P<c>(?:(?!\\[()])\\?+.)++)\\\)",
        # $...$, but not two prices. Of those, the second sign follows a space, or stands before a digit.
        r"(?<![\\\d])\$(?!\d[^$\n]*+(?<= )\$)(?P<d>(?:[^$\\\n]|\\.)++)\$(?!\d)",
    ]
)
# The smallest pieces of the mathematics that stands in prose with no delimiters.
_ATOM = "|".join(
    [
        rf"\\(?:text\w*+|mathrm|mbox|operatorname|begin|end)\s*+{_GROUP}",
        r"\\[a-zA-Z]++|\\[\\{}%$,;! ]",  # Any other command.
        r"(?<![a-zA-Z])\d++[a-zA-Z]{0,2}+(?![a-zA-Z])|\d++",  # 12, or 12xy.
        rf"(?<![a-zA-Z])(?:(?:{FUNCTIONS})(?= ?[(\d])|pi\b)",
        r"(?<![a-zA-Z'’])(?![aAI] [a-z]{2}|I['’]|[ap]\.m\.)[a-zA-Z](?![a-zA-Z])",  # A letter that is no word.
        r"(?<![a-zA-Z])[a-zA-Z]{2,}+(?=[\d^_])\d*+|(?<=[a-zA-Z][-+*/^])[a-zA-Z]{2}\b",  # The xy of xy^2 or a+xy.
        # Punctuation, where more mathematics follows it.
        r"\.(?=\d)|[,;](?= ?[-\d\\($√a-z]|[A-Z])|:(?= ?\d)(?<=\d:)|(?<=\d) : (?=\d)|!(?= ?[-+*/=)}])",
        r"[-+*/^_=<>()\[\]{}|&%$€£¥₹°−–×·⋅÷±≈≤≥≠√∛π∞θ∪∈⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻₀-₉¼-¾⅐-⅞（）＝％]",
    ]
)
_NO_DELIMITER_AHEAD = r"(?!\\[(\[]|\$\$|(?<![\\\d])\$[^$\n]++\$(?!\d)(?<![ \\]\$))"
_BARE = rf"(?:{_ATOM})(?:[ \t]*+{_NO_DELIMITER_AHEAD}(?:{_ATOM}))*+"
_EXPRESSION = re.compile(rf"{_DELIMITED}|(?P<bare>{_BARE})|[a-zA-Z]++", re.DOTALL)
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
_LOOK_BACK = 80  # Characters that are searched for a clause's start or a sign in words.
_LOOK_AHEAD = 12  # Characters after a possible unit that are read to tell whether it is one.
# In "After day 3, 24 remain", the comma ends a clause.
_CLAUSE = re.compile(r"(?i)(?:^|[.!?] )(?:since|if|when|after|before|in|for|with|at|on|as|because|by)\b[^,.]*$")


class Span(NamedTuple):
    start: int
    end: int
    text: str


def expressions(text: str, start: int, end: int) -> Iterator[Span]:
    """In order, and as they are needed."""
    while match := _EXPRESSION.search(text, start, end):
        start = match.end()
        if match.lastgroup is None:  # A word.
            continue
        span: Span | None = Span(*match.span(), match[match.lastgroup])
        if match["bare"]:
            span = _trimmed(text, match)
        if span and span.text.strip():
            span = with_unit(text, span)
            start = span.end
            yield span


def with_unit(text: str, span: Span) -> Span:
    """The span with what follows it and is part of the answer: 5 km, 5 million, 5 squared."""
    end = span.end
    if text[end - 1] == "}":
        end = past_delimiter(text, end)
    unit = ""
    while length := _length_of_unit(text, end, first=not unit):
        piece = text[end : end + length].replace("**", "")
        if text[end] == "-":  # As in "a 5-mile walk".
            piece = piece.replace("-", " ", 1)
        unit += piece
        end += length
    if not unit:
        return span
    return Span(span.start, end, span.text + unit)


def past_delimiter(text: str, place: int) -> int:
    """After the $ or the like that closes mathematics there, if one does."""
    closing = _CLOSING_DELIMITER.match(text, place, place + _LONGEST_CLOSING)
    return closing.end() if closing else place


def _length_of_unit(text: str, place: int, first: bool) -> int:
    """How many characters at that place belong to the value before them. `first` says that none has so far."""
    phrase = _ALSO_OF_THE_VALUE.match(text, place)
    if phrase:
        return len(phrase[0])
    command = _TEXT_AFTER.match(text, place)
    if command:
        content = command[0].partition("{")[2].partition("}")[0]
        return len(command[0]) if is_unit_word(content.strip()) else 0
    match = _NEXT_WORD.match(text, place)
    if not match:
        return 0
    word = match[1]
    if word >= FIRST_CHINESE:  # Chinese has no spaces, so the unit is the longest start that we know.
        for count in range(len(word), 0, -1):
            if is_unit_word(word[:count]):
                return match.start(1) + count - place
        return 0
    after = text[match.end() : match.end() + _LOOK_AHEAD]
    return len(match[0]) if _belongs_to_unit(word, after, first) else 0


def _belongs_to_unit(word: str, after: str, first: bool) -> bool:
    if word == "per":
        following = re.findall(r"\w+", after)
        return not first and bool(following) and is_unit_word(following[0])
    at_end = not re.match(r" +\w", after)
    if word in ("in", "second", "min") and not at_end:  # More often these are plain words.
        return False
    is_plural = first and at_end and word.endswith("s") and len(word) > 3
    return word.endswith("%") or is_unit_word(word) or is_plural


def _trimmed(text: str, match: re.Match[str]) -> Span | None:
    """The match without the punctuation and the Markdown around it. None if no value is left."""
    start, end = match.span()
    leading = _LEADING.match(text, start, end)
    if leading:
        start = leading.end()
    before = text[max(0, start - _LOOK_BACK) : start]
    comma = text.find(", ", start, end)
    if comma > 0 and _CLAUSE.search(before) and not re.search(r"[(\[{]", text[start:comma]):
        start = comma + len(", ")
    body = text[start:end].removesuffix(" |").rstrip(_TRAILING)
    start, body = _without_stray_brackets(start, body)
    # A last letter may be the start of the next words, as in "5, I" or "5 I'm".
    if text.startswith(("'", "’"), start + len(body)):
        body = re.sub(r"(?:,| ) ?[a-zA-Z]$", "", body)
    else:
        body = re.sub(r", ?[a-zA-Z]$", "", body)
    if not _HAS_VALUE.search(body) or _NAME_WITH_DIGITS.fullmatch(body):
        return None
    sign = _SIGN_IN_WORDS.search(before)
    end = start + len(body)
    if sign:
        body = sign[0] + body
    return Span(start, end, body)


def _without_stray_brackets(start: int, body: str) -> tuple[int, str]:
    """The start and the text that are left without a bracket that belongs to the prose around them."""
    if body.count("}") > body.count("{"):
        body = body.removesuffix("}").rstrip(_TRAILING)
    opened = body.count("(") + body.count("[")
    closed = body.count(")") + body.count("]")
    if closed > opened:
        return start, body.removesuffix(")").rstrip(_TRAILING)
    if opened > closed and "(" in body:  # A remark in brackets has begun.
        outside, _, inside = body.rpartition("(")
        if _HAS_VALUE.search(outside):
            return start, outside.rstrip(_TRAILING)
        return start + len(outside) + 1, inside
    return start, body
