"""What a reply gives as its final answer."""

import re
from collections.abc import Iterator
from itertools import islice

from rewardserve.rewards.rules.math.expressions import Span, expressions, past_delimiter, with_unit

_LONGEST_ANSWER = 2000
_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*+\{|\s++([^\s${}]++))")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_TAGGED = re.compile(r"<answer>((?:(?!</?answer>).)*+)(</answer>)?", re.DOTALL | re.IGNORECASE)
_ANNOUNCED = re.compile(
    r"(?i:(?:\b|_)answers?\b[*_\"]*+(?: (?:to|for|of) [^.\n=:]{1,60}?)? ?"
    r"(?:is\b|are\b|(?:would|should|must|will) be\b|:|=|\n)"
    r"|\bcorrect (?:option|choice)(?: is\b|:))|答案\s*+(?:应该|应|就)?[是为:：]|答[:：]|故?选(?=[:：]? ?[A-J])"
    # GSM8K's two ways, on the last line. Elsewhere, or before words, #### is a Markdown heading.
    r"|(?:####|(?<![^\n])A:)(?=[ \t]*+(?:[^\s\w#]?[^\s\w#]?[\d\\(]|[A-J]\s*+\Z)[^\n#]*+\s*+\Z)"
)
_LEAD_IN = re.compile(r"(?:[\s:：*_\"]|(?i:therefore|thus|then|just|simply|exactly|approximately|about|indeed),? )*+")
_SENTENCE = re.compile(r"(?:[^\n.!?。]|[.!](?=\S))*+")
_CHECKING = re.compile(r"(?i)\b(?:check|verif|test|confirm)\w* (?:\w+ )?$")
_MARKED_AT_END = re.compile(r"(?:\b(?:is|get|be|choose|pick)|:) (\$[^$]+\$|\*\*[^*]+\*\*|\(?[A-J]\)?)[.\s]*$")
_SHORT_ANSWER = re.compile(r"(?:option )?\W*[A-J]\b|\W*(?i:yes|no|true|false)\W*$")
_NOT_THE_ANSWER = re.compile(r"(?i)(?:\bnot(?: be| equal to)?|n't(?: be)?|\b(?:less|greater) than|不是|不等于)[\s*$]*$")

# What lies between two values tells whether the second replaces the first, or is one more guess.
_RETRACTION = re.compile(
    r"(?i)\b(?:wait|oops|sorry|actually|mistake\w*|error|wrong|incorrect|correction|corrected|instead"
    r"|but(?! (?:it )?(?:maybe|may|might|could|perhaps|possibly))|mis\w+ed|misread"
    r"|re-?check\w*|reconsider\w*|recalculat\w+|redo|scratch|retract\w*|forgot|meant?|should be|no(?=[,.:!])"
    r"|(?<!if )not|isn't|can't)\b|不对|错|更正|等等"
)
_WITHDRAWAL = re.compile(
    r"(?i)\W*+(?:(?:wait|no|but)\W++)*+(?:that|this|which|it)(?: is|'s) (?:wrong|incorrect|not right)"
)
_HEDGE = re.compile(
    r"(?i)\b(?:or|alternatively|maybe|perhaps|possibly|may|might|could|otherwise|if not|guess)\b|或|可能"
)
_CONCLUSION = re.compile(r"(?i)\b(?:so|thus|therefore|hence|final|finally|gives|then|total)\b|所以|因此|故|最终|=")
_JOINERS = re.compile(
    r"(?i)(?:[\s,;，、$*•/()?-]|\\[()\[\]]|\\q?quad|\\text|[{}]|[或者和到至]|[.](?= (?:or|maybe|perhaps))"
    r"|\b(?:or|and|to|else|maybe|perhaps|possibly|even|it|is|could|might|be|also)\b)*+"
)
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{2,}|[一-鿿]")


def final_answers(reply: str, in_words: bool = False) -> list[str]:
    """One, or each of a list. `in_words` is for a question whose answer is a letter or a word."""
    reply = reply.replace("<|begin_of_box|>", "<answer>").replace("<|end_of_box|>", "</answer>")  # GLM's.
    if _ends_inside_answer(reply):
        return []
    if answers := stated_answers(reply, in_words):
        return answers
    if in_words:
        marked = _MARKED_AT_END.search(reply[-200:])
        return [marked[1]] if marked else list(filter(None, [reply.strip()]))
    if "\\" in reply and not _WORD.search(re.sub(r"\\[a-z]+\s*\{[^{}]*\}", "", reply)) and "\n" not in reply.strip():
        return [reply.strip()]
    return _last_expressions(reply)


def stated_answers(reply: str, in_words: bool = False) -> list[str]:
    """The last that is boxed, tagged or announced, with those that are listed beside it."""
    statements: list[Span] = []
    announced = list(_announced(reply, in_words))
    found = [*_tagged(reply, in_words), *_boxes(reply), *(span for span, at_once in announced if at_once)]
    found = found or [span for span, _ in announced]
    for span in sorted(found, key=lambda span: (span.start, -span.end)):
        if not statements or span.start >= statements[-1].end:
            statements.append(span)
    if not statements:
        return []
    if withdrawal := _WITHDRAWAL.match(reply, statements[-1].end):
        return final_answers(reply[withdrawal.end() :], in_words) or [withdrawal[0]]
    listed = [statements.pop()]
    while statements and _joins_statements(reply[statements[-1].end : listed[-1].start]):
        listed.append(statements.pop())
    return [span.text.strip() for span in (*reversed(listed), *_listed_after(reply, listed[0]))]


def is_prose(text: str) -> bool:
    """Whether it has sentences, and not only a value with its unit."""
    outside = re.sub(r"\$\$[^$]*\$\$|\$[^$]*\$|\\[a-zA-Z]+(?:\s*\{[^{}]*\})*|\b(?:or|and)\b", "", text)
    return len(_WORD.findall(outside)) >= 3 and bool(re.search(r"[$\n]|\.\s*$", text))


def _ends_inside_answer(reply: str) -> bool:
    """A rollout that is cut off at 42 may have been writing 421."""
    last = max(reply.rfind("\\boxed"), reply.rfind("\\fbox"))
    opening = _BOX.match(reply, last) if last >= 0 else None
    return bool(opening and not opening[1] and _closing_brace(reply, opening.end()) is None)


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return brace.start()
    return None


def _boxes(reply: str) -> Iterator[Span]:
    place = 0
    while opening := _BOX.search(reply, place):
        place = opening.end()
        if opening[1]:
            yield Span(*opening.span(), opening[1])
        elif (closing := _closing_brace(reply, place)) is not None:
            if reply[place:closing].strip():  # An empty one repeats the instruction.
                yield with_unit(reply, Span(opening.start(), closing + 1, reply[place:closing]))
            place = closing


def _tagged(reply: str, in_words: bool) -> Iterator[Span]:
    for found in _TAGGED.finditer(reply):
        if found[1].strip(" \n.") and (found[2] or found.end() == len(reply)):
            yield Span(*found.span(), ", ".join(final_answers(found[1], in_words)) or found[1])


def _announced(reply: str, in_words: bool) -> Iterator[tuple[Span, bool]]:
    """Each with whether it follows at once, as it does not in "this answer is fine for 3 groups"."""
    for found in _ANNOUNCED.finditer(reply):
        start = _end_of(_LEAD_IN, reply, found.end())
        end = _end_of(_SENTENCE, reply, start)
        text = reply[start:end]
        is_check = _CHECKING.search(reply, max(0, found.start() - 30), found.start())
        if is_check or not text.strip() or _BOX.search(text) or "<answer>" in text:
            continue
        if in_words:
            yield Span(start, end, text.replace("**", "")), bool(_SHORT_ANSWER.match(text))
            continue
        value = next(expressions(reply, start, start + _LONGEST_ANSWER), None)
        if not value or value.start >= end:
            if re.fullmatch(r"[-+*/^()a-z ]+", text) and not _WORD.search(text):
                yield Span(start, end, text), True
            continue
        before = reply[start : value.start]
        # "Answer:" may open a whole solution, which its first number does not end.
        is_heading = "\n" in reply[found.start() : start] or (bool(before) and found[0].endswith((":", "：")))
        after = max(end, value.end)
        goes_on = is_heading and any(expressions(reply, after, after + _LONGEST_ANSWER))
        if not (goes_on or _BOX.search(value.text) or _NOT_THE_ANSWER.search(before)):
            yield value, not _WORD.search(before)


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    found = pattern.match(text, start, start + _LONGEST_ANSWER)
    return found.end() if found else start


def _joins_statements(between: str) -> bool:
    if _RETRACTION.search(between):
        return False
    *sentences, last = re.split(r"[.!?。]\s+|\n\n", between)
    if _HEDGE.search(last):
        return True
    if _CONCLUSION.search(last.removesuffix("=").removesuffix("= ")):
        return False
    return len(_WORD.findall(between)) < (4 if sentences else 12)


def _listed_after(reply: str, last: Span) -> Iterator[Span]:
    """The other guesses of "the answer is 4, or maybe 5"."""
    end = past_delimiter(reply, last.end)
    for span in islice(expressions(reply, end, end + _LONGEST_ANSWER), 20):
        between = reply[end : span.start]
        if not (_JOINERS.fullmatch(between) and re.search(r"[a-zA-Z或和、,]", between)) or "\n" in between:
            return
        is_guess = _HEDGE.search(between) or not re.match(r" +(?!or\b|and\b)[a-z]", reply[span.end : span.end + 5])
        if not is_guess:
            return
        end = span.end
        yield span


def _last_expressions(reply: str) -> list[str]:
    """Reads back from the end, in ever longer pieces that start with a paragraph."""
    length = 2000
    while True:
        start = reply.rfind("\n\n", 0, max(0, len(reply) - length)) + 1
        spans = [
            span
            for span in expressions(reply, start, len(reply))
            if not _NOT_THE_ANSWER.search(reply[max(0, span.start - 20) : span.start])
        ]
        if spans or not start:
            break
        length *= 8
    listed = spans[-1:]
    for span in reversed(spans[:-1]):
        between = reply[span.end : listed[-1].start]
        if not _joins_expressions(span.text, between, listed[-1].text):
            break
        listed.append(span)
    return [span.text.strip() for span in reversed(listed)]


def _joins_expressions(first: str, between: str, second: str) -> bool:
    if not _JOINERS.fullmatch(between) or re.fullmatch(r" (?:is|(?:could|might) be|to) ", between):
        return False
    if re.search(r"\b(?:or|and)\b|[或和]", between):
        return True
    if "=" in first and "=" in second:
        return "," in between  # Otherwise they are lines of working.
    return "=" not in first and "=" not in second
