"""The objectives. Each gives the sum of its terms, so that passes of any size add up to one batch's gradient.

None picks by a mask or reads a value, since the host would have to wait for the device. Shapes: N completions and
P pairs in the pass; T positions; C classes or objectives.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Pairs(NamedTuple):
    """Each is [P]. A tie is two pairs, one each way."""

    better: Tensor
    worse: Tensor
    shares: Tensor
    """Those of one prompt add up to 1."""
    margins: Tensor

    def gaps(self, rewards_N: Tensor) -> Tensor:
        return rewards_N.index_select(0, self.better) - rewards_N.index_select(0, self.worse) - self.margins


def all_pairs(rewards_N: Tensor, pairs: Pairs) -> Tensor:
    """Bradley-Terry. As in InstructGPT a prompt is one term, however many pairs it has."""
    return -(pairs.shares * functional.logsigmoid(pairs.gaps(rewards_N))).sum()


def plackett_luce(rewards_N: Tensor, pairs: Pairs) -> Tensor:
    """One term for a prompt: each completion is picked out of itself and all that are worse. Equals do not compete."""
    rivals = -pairs.gaps(rewards_N)
    # A log-sum-exp for each completion, over its rivals' leads and its own, which is 0.
    top = torch.zeros_like(rewards_N).scatter_reduce(0, pairs.better, rivals.detach(), "amax")
    totals = (-top).exp().index_add(0, pairs.better, (rivals - top.index_select(0, pairs.better)).exp())
    return (top + totals.log()).sum()


def squared_error(values_NC: Tensor, ratings_NC: Tensor, shares_NC: Tensor) -> Tensor:
    """The shares of one prompt add up to 1, so it is one term."""
    return (shares_NC * (values_NC - ratings_NC).square()).sum()


def outcome(logits_T: Tensor, labels_T: Tensor) -> Tensor:
    """A term for each token."""
    return functional.binary_cross_entropy_with_logits(logits_T, labels_T, reduction="sum")


def cross_entropy(logits_TC: Tensor, targets: Tensor) -> Tensor:
    """A term for each step, whose target is a distribution over classes, or for each token, whose target is an id."""
    return functional.cross_entropy(logits_TC, targets, reduction="sum")
