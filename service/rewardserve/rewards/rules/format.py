"""1 if the answer matches a pattern. One that names the reasoning's or a call's tags is held to the whole last turn."""

import re
from collections.abc import Callable, Mapping
from functools import partial

from rewardserve.data.parts import CLOSE, OPEN
from rewardserve.data.sample import Sample, valid_text, with_reasoning
from rewardserve.rewards.protocol import Reward, Score
from rewardserve.rewards.rules.pool import WorkerSettings
from rewardserve.rewards.rules.text_rule import shown, text_rule, verdict

_TAG = re.compile(r"think\\?>|tool_call")
_SOME_TEXT = r"\s*+(?:(?!</?think>).)++"


class Settings(WorkerSettings):
    pattern: re.Pattern[str] = re.compile(rf"\s*+<think>{_SOME_TEXT}</think>{_SOME_TEXT}")
    """A dot in it also matches a newline. Default: one <think> block that is not empty, and then an answer."""

    def build(self, name: str, model: object, parts: Mapping[str, Reward]) -> Reward:
        return text_rule(name, self, partial(_prepare, self.pattern.pattern), _turn_and_answer, [])


def _turn_and_answer(sample: Sample) -> tuple[str, str]:
    return valid_text(with_reasoning(sample.last_turn)), sample.parts.answer


def _prepare(source: str) -> Callable[..., Score]:
    pattern = re.compile(source, re.DOTALL)
    whole_turn = bool(_TAG.search(source))

    def check(turn: str, answer: str) -> Score:
        ends_in_call = whole_turn and turn.rstrip().endswith("</tool_call>") and (CLOSE in turn or OPEN not in turn)
        if not answer.strip() and not ends_in_call:
            return verdict(None)
        spellings = _with_opening(turn) if whole_turn else [answer if answer == turn else answer.lstrip()]
        return Score(float(any(map(pattern.fullmatch, spellings))), detail=shown(answer.strip()))

    return check


def _with_opening(turn: str) -> list[str]:
    """Many templates write the opening tag themselves, so that the policy does not."""
    reasoning, closed, _ = turn.partition(CLOSE)
    return [turn, OPEN + turn, f"{OPEN}\n{turn}"] if closed and OPEN not in reasoning else [turn]
