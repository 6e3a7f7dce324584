"""Rows become examples: the service's own rendering, and what each position that is read should give."""

import random
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from rewardserve.backends.tree import fold
from rewardserve.errors import ItemError, SetupError, TooLong
from rewardserve.model.rendered import Rendered
from rewardserve.model.rendering.renderer import Renderer
from rewardtrain.data.rows import Row, step_target
from rewardtrain.settings import Settings

Floats = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Example:
    items: list[Rendered]
    targets: Floats
    """For a bt [K, K], 1 where one completion beats another. For an orm [tokens], and for a prm [steps, classes]."""
    margins: Floats | None = None
    """For a bt, [K, K]."""

    @property
    def terms(self) -> int:
        return len(self.targets) if self.margins is None else 1

    @cached_property
    def tokens(self) -> int:
        """The distinct ones."""
        return sum(len(run.ids) for run in fold([item.needed_ids for item in self.items])[0])


@dataclass
class ExampleMaker:
    renderer: Renderer
    settings: Settings
    three_valued: bool

    def make(self, rows: list[Row], source: str, flip: float = 0) -> tuple[list[Example], str]:
        """The examples, and an account of what was dropped."""
        examples, chance = [], random.Random(self.settings.seed)
        dropped: Counter[str] = Counter()
        build = {"bt": self._ranked, "orm": self._graded, "prm": self._stepwise}[self.renderer.spec.kind]
        for row in rows:
            try:
                items = self._render(row, dropped)
                example = build(row, items, chance.random() < flip) if items else None
            except ItemError as error:
                raise SetupError(f"{source} line {row.line}: {error}") from None
            if isinstance(example, str):
                dropped[example] += 1
            elif example:
                examples.append(example)
        account = "".join(f"; dropped {count} {reason}" for reason, count in dropped.items())
        return examples, f"{len(examples)} of {len(rows)} rows{account}"

    def _render(self, row: Row, dropped: Counter[str]) -> dict[int, Rendered]:
        items = {}
        for index, sample in enumerate(row.samples()[: len(row.completions)]):
            try:
                items[index] = replace(self.renderer.render(sample), text="", offsets=None)
            except TooLong:
                dropped[f"completions over {self.renderer.max_length} tokens"] += 1
        return items

    def _ranked(self, row: Row, items: dict[int, Rendered], flip: bool) -> Example | str:
        if row.pairs is None and row.ratings is None and row.label is None:
            raise ItemError("it has no preference, rating or outcome to train a bt on")
        if not (pairs := [pair for pair in row.preferences() if items.keys() >= set(pair)]):
            return "rows with no pair left" if len(items) < len(row.completions) else "rows with nothing but ties"
        if not (pairs := [(a, b) for a, b in pairs if not np.array_equal(items[a].ids, items[b].ids)]):
            return "rows whose chosen and rejected are the same"
        places = {index: place for place, index in enumerate(sorted({index for pair in pairs for index in pair}))}
        beats, margins = np.zeros((2, len(places), len(places)), dtype=np.float32)
        for a, b in pairs:
            lead = (row.ratings[a] or 0) - (row.ratings[b] or 0) if row.ratings else 0
            cell = (places[b], places[a]) if flip else (places[a], places[b])
            beats[cell] = 1
            margins[cell] = (
                self.settings.margin if row.margin is None else row.margin
            ) + self.settings.rating_margin * lead
        return Example([items[index] for index in places], beats, margins)

    def _graded(self, row: Row, items: dict[int, Rendered], flip: bool) -> Example | str:
        if row.label is None:
            raise ItemError("it does not say which completions are correct, which an orm needs")
        targets = [np.full(len(item.positions), row.label[index] != flip, np.float32) for index, item in items.items()]
        return Example(list(items.values()), np.concatenate(targets))

    def _stepwise(self, row: Row, items: dict[int, Rendered], flip: bool) -> Example | str:
        if row.labels is None:
            raise ItemError("it has no labels for steps, which a prm needs")
        kept, targets = [], []
        for index, item in items.items():
            if judged := {step: label for step, label in enumerate(row.labels[index]) if label is not None}:
                kept.append(replace(item, positions=item.positions[list(judged)]))
                targets += [step_target(label, self.three_valued)[:: -1 if flip else 1] for label in judged.values()]
        if not kept:
            return "rows with no label"
        wrong, neutral, correct = np.array(targets, dtype=np.float32).T
        classes = self.renderer.spec.classes
        shares = {"wrong": wrong, "neutral": neutral, "correct": correct if "neutral" in classes else neutral + correct}
        return Example(kept, np.stack([shares[name] for name in classes], axis=1))
