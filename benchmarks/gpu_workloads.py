"""Traffic in the shapes that RL and reranking send. Lengths are in tokens, and follow GSM8K's and ProcessBench's."""

from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.gpu_models import Text

Chain = list[dict[str, Any]]
"""Calls that one caller makes one after another."""

_STEPS = 5


def _groups(text: Text, count: int, prompt: int, width: int, completion: int) -> list[Chain]:
    return [
        [{"prompt": text.prompt(prompt), "completions": [text.passage(completion) for _ in range(width)]}]
        for _ in range(count)
    ]


def short_groups(text: Text, count: int) -> list[Chain]:
    return _groups(text, count, 70, 4, 130)


def _single_items(text: Text, count: int) -> list[Chain]:
    bodies = [body for [body] in short_groups(text, count)]
    return [[{"prompt": body["prompt"], "completion": each}] for body in bodies for each in body["completions"]]


def _searches(text: Text, count: int) -> list[Chain]:
    solutions = [(text.prompt(70), [text.passage(55) for _ in range(_STEPS)]) for _ in range(count)]
    return [
        [{"prompt": prompt, "completion": {"steps": steps[: depth + 1]}} for depth in range(_STEPS)]
        for prompt, steps in solutions
    ]


class Workload(NamedTuple):
    name: str
    chains: Callable[[Text, int], list[Chain]]
    groups: int
    callers: int
    items_per_call: int
    steps: bool = False


WORKLOADS = [
    Workload("groups of 4 short answers", short_groups, 2400, 128, 4),
    Workload("one item a call", _single_items, 1600, 512, 1),
    Workload("800-token prompt, 4 answers", lambda text, count: _groups(text, count, 800, 4, 90), 1200, 64, 4),
    Workload("8 rollouts of 1,600 tokens", lambda text, count: _groups(text, count, 70, 8, 1600), 128, 32, 8),
    Workload("step search", _searches, 1600, 128, 1, steps=True),
    Workload("whole solutions", lambda text, n: [each[-1:] for each in _searches(text, n)], 2400, 128, 1, steps=True),
]
ONE_CALLER = Workload("one caller", lambda text, count: _groups(text, count, 70, 1, 130), 120, 1, 1)
