"""The model under training, with its loss and what is logged of it. Nothing here makes the host wait for the device."""

from collections.abc import Sequence
from dataclasses import replace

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
        self._embeddings, self._softcap = [embeddings], softcap  # In a list, so that it is not saved twice.
        self.weight = None if own_weight is None else nn.Parameter(own_weight.float().clone())

    def forward(self, features: Tensor) -> Tensor:
        weight = self._embeddings[0].get_parameter("weight") if self.weight is None else self.weight
        logits = functional.linear(features, weight)
        return torch.tanh(logits / self._softcap) * self._softcap if self._softcap else logits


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
        self.backbone, self.head, self.language = backbone, head, language
        self._spec, self._settings, self._length_slope = spec, settings, length_slope
        # FSDP shards each of these alone.
        self._no_split_modules = list({type(layer).__name__ for layer in layers_of(self)})

    def train(self, mode: bool = True) -> "Objective":
        """Dropout stays off, as in TRL: it would make the two sides of a pair differ by noise."""
        return super().train(False)

    def forward(self, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
        """The loss summed over its terms, and the [MEANS, 2] tally."""
        items = [item for example in examples for item in example.items]
        if isinstance(self.backbone, StoredFeatures):
            features = self.backbone(examples)
        else:
            with autocast(next(self.parameters()).device, self._settings):
                features = self.backbone(list(map(_with_lead, items)) if self.language else items).float()
        if self._spec.kind == "bt":
            loss, tally = self._preferences(self.head(features), examples)
        else:
            [targets] = to_device([np.concatenate([example.targets for example in examples])], features.device)
            loss, tally = (self._steps if self._spec.kind == "prm" else self._outcomes)(features, targets, items)
        terms = sum(example.terms for example in examples)
        return loss, torch.stack([torch.stack([loss, loss.new_full((), terms)]), *tally]).detach()

    def _preferences(self, outputs: Tensor, examples: Sequence[Example]) -> tuple[Tensor, list[Tensor]]:
        pairs, decided = _pairs(examples, self._length_slope, outputs.device)
        if self._spec.objectives:
            given = [example.ratings for example in examples if example.ratings is not None]
            ratings, shares = _regression(given, outputs.device)
            [weights] = to_device([np.array(self._spec.objective_weights, np.float32)], outputs.device)
            loss, rewards = losses.squared_error(outputs, ratings, shares), outputs @ weights
        else:
            rank, rewards = losses.all_pairs if self._settings.loss == "pairs" else losses.plackett_luce, outputs[:, 0]
            loss = rank(rewards, pairs)
            if self._settings.center:
                zeros = [np.zeros((len(example.items), 1), np.float32) for example in examples]
                loss = loss + self._settings.center * losses.squared_error(outputs, *_regression(zeros, outputs.device))
        good, bad = (rewards.detach().index_select(0, side) for side in (pairs.better, pairs.worse))
        return loss, [_tally(values, decided) for values in (good > bad, good == bad, good, bad)]

    def _outcomes(self, features: Tensor, targets: Tensor, items: list[Rendered]) -> tuple[Tensor, list[Tensor]]:
        loss = features.new_zeros(())
        if self.language:  # Each token is predicted from the position before it.
            rows = features.split([len(item.positions) + 1 for item in items])
            [ids] = to_device([np.concatenate([item.ids[item.positions] for item in items])], features.device)
            before, features = torch.cat([each[:-1] for each in rows]), torch.cat([each[1:] for each in rows])
            with autocast(features.device, self._settings):
                loss = self._settings.lm_weight * losses.cross_entropy(self.language(before), ids)
        logits = self.head(features)[:, 0]
        return loss + losses.outcome(logits, targets), _verdicts(logits.sigmoid(), targets)

    def _steps(self, features: Tensor, targets: Tensor, _: list[Rendered]) -> tuple[Tensor, list[Tensor]]:
        logits, wrong = self.head(features), self._spec.classes.index("wrong")
        return losses.cross_entropy(logits, targets), _verdicts(1 - logits.softmax(1)[:, wrong], 1 - targets[:, wrong])


def _pairs(examples: Sequence[Example], length_slope: float, device: torch.device) -> tuple[losses.Pairs, Tensor]:
    """All the pass's pairs, and 1 for each that is no tie."""
    sides, numbers, first = [], [], 0
    for example in examples:
        assert example.margins is not None
        better, worse = cells = example.targets.nonzero()
        wins, margins = example.targets[cells], example.margins[cells]
        if example.lengths is not None:  # The winner is asked for less, by what its length already gives it.
            margins = margins - length_slope * (example.lengths[better] - example.lengths[worse])
        sides.append(np.stack(cells) + first)
        numbers.append(np.stack([wins / wins.sum(), margins, wins == 1], dtype=np.float32))
        first += len(example.items)
    [indices], [(shares, leads, decided)] = (to_device([np.hstack(each)], device) for each in (sides, numbers))
    return losses.Pairs(indices[0], indices[1], shares, leads), decided


def _regression(ratings: Sequence[Floats], device: torch.device) -> Sequence[Tensor]:
    """From each example's ratings: all of them, and each one's share of its example's term."""
    shares = [np.divide(known, known.sum(), dtype=np.float32) for known in map(np.isfinite, ratings)]
    return to_device([np.nan_to_num(np.concatenate(ratings)), np.concatenate(shares)], device)


def _with_lead(item: Rendered) -> Rendered:
    return replace(item, positions=np.append(max(item.positions[0] - 1, 0), item.positions))


def _verdicts(scores: Tensor, targets: Tensor) -> list[Tensor]:
    right = targets >= 0.5
    hits = torch.where(right, scores > 0.5, scores < 0.5)
    every = torch.ones_like(right)
    return [_tally(hits, every), _tally(scores == 0.5, every), _tally(scores, right), _tally(scores, ~right)]


def _tally(values: Tensor, counted: Tensor) -> Tensor:
    return torch.stack([(values.float() * counted).sum(), counted.float().sum()])
