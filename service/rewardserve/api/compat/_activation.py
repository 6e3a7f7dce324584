"""The activations that other servers apply to a score. A raw score is the reward's own, as on `/score`."""

from typing import NamedTuple

from rewardserve.model.arrays import sigmoid
from rewardserve.rewards.protocol import Reward
from rewardserve.wire import PROBABILITY_KINDS

# A pairwise judge gives a share of wins.
_FROM_0_TO_1 = (*PROBABILITY_KINDS, "pairwise")


def from_0_to_1(reward: Reward, scores: list[float]) -> list[float]:
    """Cohere's and TEI's range. A reward whose own scores lie in it gets no sigmoid."""
    settings = reward.settings
    if reward.kind in _FROM_0_TO_1 and (settings.mean, settings.std) == (0, 1):
        return [min(max(score, 0), 1) for score in scores]  # A failure score may lie outside.
    return [float(sigmoid(score)) for score in scores]


def vllm_squashes(reward: Reward, use_activation: bool | None) -> bool:
    is_logit = reward.kind in ("bt", "value")
    return is_logit and use_activation is not False and not reward.describe().get("regression")


def as_in_vllm(reward: Reward, scores: list[float], use_activation: bool | None) -> list[float]:
    return from_0_to_1(reward, scores) if vllm_squashes(reward, use_activation) else scores


class Labelled(NamedTuple):
    names: list[str]
    values: list[float]


def label_names(reward: Reward) -> list[str]:
    return list(reward.describe().get("labels", ["LABEL_0"]))


def labelled(reward: Reward, scores: list[float], squash: bool) -> list[Labelled]:
    """Of two labels, the score is the good one's log-odds. Raw, it stands alone, as their logits are not kept."""
    names = label_names(reward)
    good = reward.describe()["classes"].index("correct") if len(names) == 2 else 0
    if not squash:
        return [Labelled([names[good]], [score]) for score in scores]
    rows = []
    for probability in from_0_to_1(reward, scores):
        probabilities = [1 - probability] * len(names)
        probabilities[good] = probability
        rows.append(Labelled(names, probabilities))
    return rows
