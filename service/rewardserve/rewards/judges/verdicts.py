"""From a judge's reply to a value. It is read in one way, wherever the judge runs."""

import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from rewardserve.data.channels import after_reasoning
from rewardserve.data.inline import CLOSE
from rewardserve.errors import NoVerdict
from rewardserve.rewards.judges.questions import Question
from rewardserve.rewards.judges.settings import JudgeSettings, listed

_DRESSING = " \t\r\n*_`\"'[]()."
_LAST_LINE_CHARACTERS = 300

Chances = Mapping[str, float]
"""Each label's probability."""


@dataclass(frozen=True, slots=True)
class Reply:
    text: str
    chances_at: Callable[[int], Chances | None]
    """For the token at that character. None if they are not known."""
    cut_off: bool = False
    reasoned_apart: bool = False
    """Whether it reasoned before the text, in a field of its own."""

    @property
    def reasoned(self) -> bool:
        return self.reasoned_apart or after_reasoning(self.text) != 0


class VerdictReader:
    def __init__(self, settings: JudgeSettings) -> None:
        self._settings = settings
        self._labels = {label.strip().casefold(): label for label in settings.labels}
        longest_first = sorted(settings.labels, key=len, reverse=True)
        self._any_label = "|".join(re.escape(label.strip()) for label in longest_first)
        self._first_label = re.compile(rf"({self._any_label})(?!\w)", re.IGNORECASE)
        # Of "1" and "10", a first token of "1" says nothing.
        are_distinct = not any(a != b and a.startswith(b) for a in self._labels for b in self._labels)
        self.one_token_may_do = settings.answers_at_once and are_distinct

    def label_of(self, text: str) -> str | None:
        label = self._labels.get(text.strip().casefold())
        if label:
            return label
        bare = text.strip(_DRESSING + "{}<>:=")
        return self._labels.get(bare.casefold())

    def value(self, reply: Reply, question: Question) -> float:
        if reply.cut_off:
            raise NoVerdict("the judge's reply was cut off; raise max_tokens")
        start = after_reasoning(reply.text)
        if start is None:
            raise NoVerdict("the judge's reasoning never ends")
        verdict, place = self._find(reply, start, question)
        if self._settings.gives_number:
            return _number(verdict or "")
        label = None
        if verdict is not None:
            label = self.label_of(verdict)
            if not label:
                raise NoVerdict(f"the judge's verdict is not {listed(list(self._settings.labels))}")
        return self._weighed(label, reply.chances_at(place), reply.reasoned)

    def _find(self, reply: Reply, start: int, question: Question) -> tuple[str | None, int]:
        """The verdict as it is written, if it is, and its place."""
        answer = reply.text[start:]
        if self._settings.pattern:
            verdict, place = _last_match(self._settings.pattern, answer, question.judged)
            return verdict, start + place
        match = self._match_label(reply, answer, question)
        if match:
            if any(CLOSE in text for text in question.judged):
                self._check_no_rival(reply, start, match[1])
            return match[1], start + match.start(1)
        if not self._settings.answers_at_once:
            raise NoVerdict("the judge's reply does not end in a verdict")
        if not answer.strip():
            return None, start
        leading_space = len(answer) - len(answer.lstrip())
        return None, start + leading_space

    def _match_label(self, reply: Reply, answer: str, question: Question) -> re.Match[str] | None:
        """A label at the answer's start or end. After reasoning, the end comes first."""
        begin = len(answer) - len(answer.lstrip(_DRESSING))
        end = len(answer.rstrip(_DRESSING))
        last_line = rf"(?:\A[\s*_`\"'\[(]*|verdict{question.mark}[\s*_]*:[\s*_`\"'\[(]*)({self._any_label})\Z"
        at_end = re.compile(last_line, re.IGNORECASE).search(answer, max(0, end - _LAST_LINE_CHARACTERS), end)
        if not self._settings.answers_at_once:
            return at_end
        at_start = self._first_label.match(answer, begin)
        if reply.reasoned:
            return at_end or at_start
        return at_start or at_end

    def _check_no_rival(self, reply: Reply, start: int, verdict: str) -> None:
        """The judge may have answered first, and then quoted a closing tag and a verdict from the judged text."""
        if not self._settings.answers_at_once:
            return
        *earlier, _ = reply.text[:start].split(CLOSE)
        for piece in earlier:
            rival = self._first_label.match(piece.lstrip(_DRESSING))
            if rival and self.label_of(rival[1]) != self.label_of(verdict):
                raise NoVerdict("the judge gives two verdicts, around a </think> that it may be quoting")

    def _weighed(self, label: str | None, chances: Chances | None, reasoned: bool) -> float:
        settings = self._settings
        values = settings.labels
        if chances is None and settings.answers_at_once and settings.url and not reasoned:
            raise NoVerdict("the judge's endpoint gave no logprobs; to go by its verdict alone, set thinks")
        if label is not None and not (chances and chances[label]):  # It takes several tokens.
            return values[label]
        chances = chances or {}
        share = sum(chances.values())
        if not share or share < settings.min_label_share:
            raise NoVerdict(f"the judge's likeliest tokens are not {listed(list(values))}")
        if settings.weighs:
            return sum(chance * values[name] for name, chance in chances.items()) / share
        return values[label or max(chances, key=chances.__getitem__)]


def _last_match(pattern: re.Pattern[str], answer: str, judged: list[str]) -> tuple[str, int]:
    matches = list(pattern.finditer(answer))
    if not matches:
        raise NoVerdict("the judge's reply does not match the pattern")
    last = matches[-1]
    before = answer[: last.start()].strip(_DRESSING)
    after = answer[last.end() :].rstrip(_DRESSING + "$\\")
    is_inside = bool(before) and "\n" in after
    if is_inside and any(last[0] in text for text in judged):
        raise NoVerdict("the judge's last verdict is one that it may be quoting from the judged text")
    group = min(1, pattern.groups)
    return last[group] or "", max(0, last.start(group))


def _number(verdict: str) -> float:
    with suppress(ValueError):
        number = float(verdict)
        if math.isfinite(number):
            return number
    raise NoVerdict("the judge's verdict is not a number")
