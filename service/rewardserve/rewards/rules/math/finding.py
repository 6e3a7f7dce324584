"""What a reply gives as its final answer."""

import re
from collections.abc import Iterator
from itertools import islice

from rewardserve.rewards.rules.math.expressions import Span, expressions, past_delimiter, with_unit

# These are in characters.
_LONGEST_ANSWER = 2000
_LONGEST_MARKED_ENDING = 200
_LONGEST_CHECKING = 30
_LONGEST_DENIAL = 20
_FIRST_PIECE = 2000

_PIECE_GROWTH = 8
_MOST_FURTHER_GUESSES = 20
# Two statements with this many words between them, or more, are not one list.
_WORDS_APART_IN_A_SENTENCE = 12
_WORDS_APART_ACROSS_SENTENCES = 4

_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*+\{|\s++([^\s${}]++))")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_TAGGED = re.compile(r"<answer>((?:(?!</?answer>).)*+)(</answer>)?", re.DOTALL | re.IGNORECASE)
_ANSWER_IS = (
    r"(?:\b|_)answers?\b[*_\"]*+(?: (?:to|for|of) [^.\n=:]{1,60}?)? ?"
    r"(?:is\b|are\b|(?:would|should|must|will) be\b|:|=|\n)"
)
_OPTION_IS = r"\bcorrect (?:option|choice)(?: is\b|:)"
_IN_CHINESE = r"答案\s*+(?:应该|应|就)?[是为:：]|答[:：]|故?选(?=[:：]? ?[A-J])"
# GSM8K's two ways, on the last line. Elsewhere, or before words, #### is a Markdown heading.
_AS_IN_GSM8K = r"(?:####|(?<![^\n])A:)(?=[ \t]*+(?:[^\s\w#]?[^\s\w#]?[\d\\(]|[A-J]\s*+\Z)[^\n#]*+\s*+\Z)"
_ANNOUNCED = re.compile(f"(?i:{_ANSWER_IS}|{_OPTION_IS})|{_IN_CHINESE}|{_AS_IN_GSM8K}")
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
    answers = stated_answers(reply, in_words)
    if answers:
        return answers
    if in_words:
        marked = _MARKED_AT_END.search(reply[-_LONGEST_MARKED_ENDING:])
        if marked:
            return [marked[1]]
        return [reply.strip()] if reply.strip() else []
    if _is_one_formula(reply):
        return [reply.strip()]
    return _last_expressions(reply)


def stated_answers(reply: str, in_words: bool = False) -> list[str]:
    """The last that is boxed, tagged or announced, with those that are listed beside it."""
    statements = _statements(reply, in_words)
    if not statements:
        return []
    last = statements.pop()
    withdrawal = _WITHDRAWAL.match(reply, last.end)
    if withdrawal:
        return final_answers(reply[withdrawal.end() :], in_words) or [withdrawal[0]]
    listed = [last]
    while statements and _joins_statements(reply[statements[-1].end : listed[-1].start]):
        listed.append(statements.pop())
    return [span.text.strip() for span in (*reversed(listed), *_listed_after(reply, last))]


def is_prose(text: str) -> bool:
    """Whether it has sentences, and not only a value with its unit."""
    outside = re.sub(r"\$\$[^$]*\$\$|\$[^$]*\$|\\[a-zA-Z]+(?:\s*\{[^{}]*\})*|\b(?:or|and)\b", "", text)
    return len(_WORD.findall(outside)) >= 3 and bool(re.search(r"[$\n]|\.\s*$", text))


def _is_one_formula(reply: str) -> bool:
    """Whether it is one line of LaTeX, with no words outside its commands."""
    if "\\" not in reply:
        return False
    outside_commands = re.sub(r"\\[a-z]+\s*\{[^{}]*\}", "", reply)
    return not _WORD.search(outside_commands) and "\n" not in reply.strip()


def _statements(reply: str, in_words: bool) -> list[Span]:
    """All that is boxed, tagged or announced, in order. Of those that overlap, the first and longest is kept."""
    announced = list(_announced(reply, in_words))
    direct = [span for span, at_once in announced if at_once]
    candidates = [*_tagged(reply, in_words), *_boxes(reply), *direct]
    if not candidates:
        candidates = [span for span, _ in announced]
    statements: list[Span] = []
    for span in sorted(candidates, key=lambda span: (span.start, -span.end)):
        if not statements or span.start >= statements[-1].end:
            statements.append(span)
    return statements


def _ends_inside_answer(reply: str) -> bool:
    """A rollout that is cut off at 42 may have been writing 421."""
    last = max(reply.rfind("\\boxed"), reply.rfind("\\fbox"))
    if last < 0:
        return False
    opening = _BOX.match(reply, last)
    if not opening or opening[1]:  # The group is the content of a box with no braces.
        return False
    return _closing_brace(reply, opening.end()) is None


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
            continue
        closing = _closing_brace(reply, place)
        if closing is None:
            continue
        content = reply[place:closing]
        if content.strip():  # An empty box only repeats the instruction.
            yield with_unit(reply, Span(opening.start(), closing + 1, content))
        place = closing


def _tagged(reply: str, in_words: bool) -> Iterator[Span]:
    for tag in _TAGGED.finditer(reply):
        content, closing = tag.groups()
        if content.strip(" \n.") and (closing or tag.end() == len(reply)):
            answers = final_answers(content, in_words)
            yield Span(*tag.span(), ", ".join(answers) or content)


def _announced(reply: str, in_words: bool) -> Iterator[tuple[Span, bool]]:
    """Each announced answer, and whether it follows at once. In "this answer is fine for 3 groups", it does not."""
    for announcement in _ANNOUNCED.finditer(reply):
        begin = announcement.start()
        start = _end_of(_LEAD_IN, reply, announcement.end())
        end = _end_of(_SENTENCE, reply, start)
        text = reply[start:end]
        is_check = _CHECKING.search(reply, max(0, begin - _LONGEST_CHECKING), begin)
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
        is_heading = "\n" in reply[begin:start] or (bool(before) and announcement[0].endswith((":", "：")))
        after = max(end, value.end)
        goes_on = is_heading and any(expressions(reply, after, after + _LONGEST_ANSWER))
        if not (goes_on or _BOX.search(value.text) or _NOT_THE_ANSWER.search(before)):
            yield value, not _WORD.search(before)


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start, start + _LONGEST_ANSWER)
    return match.end() if match else start


def _joins_statements(between: str) -> bool:
    if _RETRACTION.search(between):
        return False
    *sentences, last = re.split(r"[.!?。]\s+|\n\n", between)
    if _HEDGE.search(last):
        return True
    if _CONCLUSION.search(last.removesuffix("=").removesuffix("= ")):
        return False
    words_apart = _WORDS_APART_ACROSS_SENTENCES if sentences else _WORDS_APART_IN_A_SENTENCE
    return len(_WORD.findall(between)) < words_apart


def _listed_after(reply: str, last: Span) -> Iterator[Span]:
    """The other guesses of "the answer is 4, or maybe 5"."""
    end = past_delimiter(reply, last.end)
    for span in islice(expressions(reply, end, end + _LONGEST_ANSWER), _MOST_FURTHER_GUESSES):
        between = reply[end : span.start]
        is_joined = _JOINERS.fullmatch(between) and re.search(r"[a-zA-Z或和、,]", between)
        if not is_joined or "\n" in between:
            return
        after = reply[span.end : span.end + len(" and ")]
        starts_a_clause = re.match(r" +(?!or\b|and\b)[a-z]", after)  # As in "and 5 are left".
        if starts_a_clause and not _HEDGE.search(between):
            return
        end = span.end
        yield span


def _last_expressions(reply: str) -> list[str]:
    """Reads back from the end, in ever longer pieces that start with a paragraph."""
    length = _FIRST_PIECE
    while True:
        start = reply.rfind("\n\n", 0, max(0, len(reply) - length)) + 1
        spans = [span for span in expressions(reply, start, len(reply)) if not _is_denied(reply, span)]
        if spans or not start:
            break
        length *= _PIECE_GROWTH
    listed = spans[-1:]
    for span in reversed(spans[:-1]):
        between = reply[span.end : listed[-1].start]
        if not _joins_expressions(span.text, between, listed[-1].text):
            break
        listed.append(span)
    return [span.text.strip() for span in reversed(listed)]


def _is_denied(reply: str, span: Span) -> bool:
    before = reply[max(0, span.start - _LONGEST_DENIAL) : span.start]
    return bool(_NOT_THE_ANSWER.search(before))


def _joins_expressions(first: str, between: str, second: str) -> bool:
    if not _JOINERS.fullmatch(between) or re.fullmatch(r" (?:is|(?:could|might) be|to) ", between):
        return False
    if re.search(r"\b(?:or|and)\b|[或和]", between):
        return True
    if "=" in first and "=" in second:
        return "," in between  # Otherwise they are lines of working.
    return "=" not in first and "=" not in second
