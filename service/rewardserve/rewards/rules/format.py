"""1 if the answer matches a pattern. One that names the reasoning's or a call's tags is held to the whole last turn."""

import re
from collections.abc import Callable, Mapping
from functools import partial

from rewardserve.data.inline import CLOSE, OPEN, spelt_out
from rewardserve.data.sample import Sample, valid_text
from rewardserve.rewards.protocol import ItemScore, Reward
from rewardserve.rewards.rules.pool import WorkerSettings
from rewardserve.rewards.rules.text_rule import shown, text_rule, verdict

_TAG = re.compile(r"think\\?>|tool_call")
_SOME_TEXT = r"\s*+(?:(?!</?think>).)++"


class Settings(WorkerSettings):
    pattern: re.Pattern[str] = re.compile(rf"\s*+<think>{_SOME_TEXT}</think>{_SOME_TEXT}")
    """A dot in it also matches a newline. Default: one <think> block that is not empty, and then an answer."""

    def build(self, name: str, model: object, parts: Mapping[str, Reward]) -> Reward:
        return text_rule(name, self, partial(_prepare, self.pattern.pattern), _turn_and_answer, [])


def _turn_and_answer(sample: Sample) -> tuple[list[str], str]:
    """The ways in which the policy may have written its last turn, and that turn's answer."""
    turn = sample.last_turn
    text = valid_text(spelt_out(turn))
    if "reasoning_content" not in turn:
        return _with_opening(text, sample.think_opened), sample.parts.answer
    # The parser has taken away the spacing around the tags.
    reasoning = turn["reasoning_content"]
    rest = spelt_out(turn | {"reasoning_content": ""})
    spellings = [text]
    if rest:
        blocks = f"{OPEN}{reasoning}{CLOSE}", f"{OPEN}\n{reasoning}\n{CLOSE}"
        spellings += [block + gap + rest for block in blocks for gap in ("", "\n", "\n\n")]
    return spellings, sample.parts.answer


def _prepare(source: str) -> Callable[..., ItemScore]:
    pattern = re.compile(source, re.DOTALL)
    whole_turn = bool(_TAG.search(source))

    def check(spellings: list[str], answer: str) -> ItemScore:
        turn = spellings[0]
        may_lack_answer = whole_turn and _ends_in_call(turn)
        if not answer.strip() and not may_lack_answer:
            return verdict(None)
        if not whole_turn:
            if answer != turn:  # The spacing after the reasoning is no part of the answer.
                answer = answer.lstrip()
            spellings = [answer]
        matches = any(map(pattern.fullmatch, spellings))
        return ItemScore(float(matches), detail=shown(answer.strip()))

    return check


def _ends_in_call(turn: str) -> bool:
    """A tool call inside reasoning that never ends does not count."""
    return turn.rstrip().endswith("</tool_call>") and (CLOSE in turn or OPEN not in turn)


def _with_opening(turn: str, was_added: bool | None) -> list[str]:
    """Many templates write the opening tag themselves, so that the policy does not."""
    bare = turn.removeprefix(f"{OPEN}\n") if was_added else turn
    reasoning, closed, _ = bare.partition(CLOSE)
    if closed and OPEN not in reasoning:
        return [bare, OPEN + bare, f"{OPEN}\n{bare}"]
    return [turn]
