"""The model under training, with its loss and what is logged of it. Nothing here makes the host wait for the device."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rewardserve.backends.attention import to_device
from rewardserve.model.arrays import Floats
from rewardserve.model.rendered import Rendered
from rewardserve.model.spec import Spec
from rewardtrain import losses
from rewardtrain.examples import Example
from rewardtrain.frozen import StoredFeatures
from rewardtrain.layers import autocast, layers_of
from rewardtrain.settings import Settings

MEANS = ("loss", "accuracy", "ties", "chosen", "rejected")
"""What a pass tallies, each as a sum and a count. For an orm or a prm, the last two are the scores of what is right
and of what is wrong."""


class LanguageHead(nn.Module):
    def __init__(self, embeddings: nn.Module, own_weight: Tensor | None, softcap: float | None) -> None:
        """Without a weight of its own, it is tied to the embeddings."""
        super().__init__()
        self._embeddings = [embeddings]  # In a list, so that it is not saved twice.
        self._softcap = softcap
        self.weight = None if own_weight is None else nn.Parameter(own_weight.float().clone())

    def forward(self, features: Tensor) -> Tensor:
        weight = self.weight
        if weight is None:
            weight = self._embeddings[0].get_parameter("weight")
        logits = functional.linear(features, weight)
        if self._softcap:
            return torch.tanh(logits / self._softcap) * self._softcap
        return logits


class Objective(nn.Module):
    _keys_to_ignore_on_save = None  # Trainer looks for this when it resumes.

    def __init__(
        self,
        backbone: nn.Module,
        head: nn.Module,
        spec: Spec,
        settings: Settings,
        length_slope: float = 0,
        language: LanguageHead | None = None,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head
        self.language = language
        self._spec = spec
        self._settings = settings
        self._length_slope = length_slope
        # FSDP shards each of these alone.
        self._no_split_modules = list({type(layer).__name__ for layer in layers_of(self)})

    def train(self, mode: bool = True) -> "Objective":
        """Dropout stays off, as in TRL: it would make the two sides of a pair differ by noise."""
        return super().train(False)

    def forward(self, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
        """The loss summed over its terms, and the [MEANS, 2] tally."""
        items = [item for example in examples for item in example.items]
        features = self._features(examples, items)
        if self._spec.kind == "bt":
            loss, tallies = self._preferences(self.head(features), examples)
        else:
            [targets] = to_device([np.concatenate([example.targets for example in examples])], features.device)
            if self._spec.kind == "prm":
                loss, tallies = self._steps(features, targets)
            else:
                loss, tallies = self._outcomes(features, targets, items)
        terms = sum(example.terms for example in examples)
        loss_tally = torch.stack([loss, loss.new_full((), terms)])
        return loss, torch.stack([loss_tally, *tallies]).detach()

    def _features(self, examples: Sequence[Example], items: list[Rendered]) -> Any:
        if isinstance(self.backbone, StoredFeatures):
            return self.backbone(examples)
        if self.language:
            items = [_with_previous_position(item) for item in items]
        with autocast(next(self.parameters()).device, self._settings):
            return self.backbone(items).float()

    def _preferences(self, outputs: Tensor, examples: Sequence[Example]) -> tuple[Tensor, list[Tensor]]:
        pairs, decided = _pairs(examples, self._length_slope, outputs.device)
        if self._spec.objectives:
            rated = [example.ratings for example in examples if example.ratings is not None]
            ratings, shares = _regression(rated, outputs.device)
            [weights] = to_device([np.array(self._spec.objective_weights, np.float32)], outputs.device)
            loss = losses.squared_error(outputs, ratings, shares)
            rewards = outputs @ weights
        else:
            rewards = outputs[:, 0]
            if self._settings.loss == "pairs":
                loss = losses.all_pairs(rewards, pairs)
            else:
                loss = losses.plackett_luce(rewards, pairs)
            if self._settings.center:
                loss = loss + self._settings.center * _centring_loss(outputs, examples)
        chosen = rewards.detach().index_select(0, pairs.better)
        rejected = rewards.detach().index_select(0, pairs.worse)
        return loss, [_tally(values, decided) for values in (chosen > rejected, chosen == rejected, chosen, rejected)]

    def _outcomes(self, features: Tensor, targets: Tensor, items: list[Rendered]) -> tuple[Tensor, list[Tensor]]:
        loss = features.new_zeros(())
        if self.language:  # Each token is predicted from the position before it.
            by_item = features.split([len(item.positions) + 1 for item in items])
            [ids] = to_device([np.concatenate([item.ids[item.positions] for item in items])], features.device)
            before = torch.cat([rows[:-1] for rows in by_item])
            features = torch.cat([rows[1:] for rows in by_item])
            with autocast(features.device, self._settings):
                loss = self._settings.lm_weight * losses.cross_entropy(self.language(before), ids)
        logits = self.head(features)[:, 0]
        loss = loss + losses.outcome(logits, targets)
        return loss, _verdicts(logits.sigmoid(), targets)

    def _steps(self, features: Tensor, targets: Tensor) -> tuple[Tensor, list[Tensor]]:
        logits = self.head(features)
        loss = losses.cross_entropy(logits, targets)
        wrong = self._spec.classes.index("wrong")
        scores = 1 - logits.softmax(1)[:, wrong]
        return loss, _verdicts(scores, 1 - targets[:, wrong])


def _pairs(examples: Sequence[Example], length_slope: float, device: torch.device) -> tuple[losses.Pairs, Tensor]:
    """All the pass's pairs, and 1 for each that is no tie."""
    sides = []
    numbers = []
    first_item = 0
    for example in examples:
        assert example.margins is not None
        better, worse = example.targets.nonzero()
        wins = example.targets[better, worse]
        margins = example.margins[better, worse]
        if example.lengths is not None:  # The winner is asked for less, by what its length already gives it.
            margins = margins - length_slope * (example.lengths[better] - example.lengths[worse])
        sides.append(np.stack([better, worse]) + first_item)
        numbers.append(np.stack([wins / wins.sum(), margins, wins == 1], dtype=np.float32))
        first_item += len(example.items)
    [sides_2P] = to_device([np.hstack(sides)], device)
    [numbers_3P] = to_device([np.hstack(numbers)], device)
    shares_P, margins_P, decided_P = numbers_3P
    return losses.Pairs(sides_2P[0], sides_2P[1], shares_P, margins_P), decided_P


def _centring_loss(outputs: Tensor, examples: Sequence[Example]) -> Tensor:
    """Each example's mean squared reward."""
    zeros = [np.zeros((len(example.items), 1), np.float32) for example in examples]
    targets, shares = _regression(zeros, outputs.device)
    return losses.squared_error(outputs, targets, shares)


def _regression(ratings: Sequence[Floats], device: torch.device) -> Sequence[Tensor]:
    """From each example's ratings: all of them, and each one's share of its example's term."""
    shares = [np.divide(known, known.sum(), dtype=np.float32) for known in map(np.isfinite, ratings)]
    return to_device([np.nan_to_num(np.concatenate(ratings)), np.concatenate(shares)], device)


def _with_previous_position(item: Rendered) -> Rendered:
    previous = max(item.positions[0] - 1, 0)
    return replace(item, positions=np.append(previous, item.positions))


def _verdicts(scores: Tensor, targets: Tensor) -> list[Tensor]:
    """The tallies of `MEANS`, but for the loss."""
    right = targets >= 0.5
    hits = torch.where(right, scores > 0.5, scores < 0.5)
    every = torch.ones_like(right)
    return [_tally(hits, every), _tally(scores == 0.5, every), _tally(scores, right), _tally(scores, ~right)]


def _tally(values: Tensor, counted: Tensor) -> Tensor:
    """The sum of the values that are counted, and their number."""
    return torch.stack([(values.float() * counted).sum(), counted.float().sum()])
