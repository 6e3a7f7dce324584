"""1 if the final answer equals the reference as mathematics."""

from collections.abc import Callable, Mapping
from importlib.metadata import version

from rewardserve.data.sample import Sample
from rewardserve.rewards.protocol import ItemScore, Reward
from rewardserve.rewards.rules.pool import WorkerSettings
from rewardserve.rewards.rules.text_rule import Reference, answer_and_references, text_rule

QUESTIONS_END = 500
"""How many of a question's last characters are searched for the scale or the base that it asks for."""
_LIBRARIES = ("math-verify", "latex2sympy2_extended", "sympy")


class Settings(WorkerSettings):
    def build(self, name: str, model: object, parts: Mapping[str, Reward]) -> Reward:
        return text_rule(name, self, _prepare, _arguments, list(map(version, _LIBRARIES)))


def _arguments(sample: Sample) -> tuple[str, str, list[Reference]]:
    return sample.question[-QUESTIONS_END:], *answer_and_references(sample)


def _prepare() -> Callable[..., ItemScore]:
    from rewardserve.rewards.rules.math import algebra, grading  # Late: only the workers need SymPy.

    algebra.prepare()
    return grading.grade
