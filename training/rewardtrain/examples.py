"""A row becomes an example: the service's own rendering, and what each position that is read should give."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from rewardserve.backends.tree import fold
from rewardserve.data.tables import column_key
from rewardserve.errors import ItemError, TooLong
from rewardserve.model.arrays import Floats
from rewardserve.model.rendered import Rendered
from rewardserve.model.rendering.renderer import Renderer
from rewardtrain.data.rows import Row, step_target
from rewardtrain.settings import Settings

TIE = 0.5


@dataclass(frozen=True, eq=False)
class Example:
    items: list[Rendered]
    targets: Floats
    """For a bt [K, K]: 1 where one completion beats another, and `TIE` both ways for equals. For an orm [tokens], and
    for a prm [steps, classes]."""
    margins: Floats | None = None
    """For a bt, [K, K]."""
    lengths: Floats | None = None
    """Under length control, [K]: the logarithm of each completion's length."""
    ratings: Floats | None = None
    """With objectives, [K, objectives]. NaN stands for no rating."""
    number: int = 0
    """Its place in the course."""

    @property
    def terms(self) -> int:
        """Of the loss. A bt's example is one term, however many pairs it has."""
        if self.margins is None:
            return len(self.targets)
        return 1

    @property
    def pairs(self) -> int:
        if self.margins is None:
            return 0
        return round(float(self.targets.sum()))

    @property
    def tokens(self) -> int:
        """The distinct ones."""
        runs, _ = fold([item.needed_ids for item in self.items])
        return sum(len(run.ids) for run in runs)

    @property
    def content(self) -> bytes:
        """Unfinished runs store a digest of this, so it must not change."""
        arrays = self.targets, self.margins, self.ratings, *(item.ids for item in self.items)
        return b"".join(array.tobytes() for array in arrays if array is not None)


@dataclass
class ExampleMaker:
    """Each of its builders gives an example, or else says what kind of row teaches nothing."""

    renderer: Renderer
    settings: Settings
    three_valued: bool

    def render(self, row: Row, dropped: Counter[str]) -> dict[int, Rendered]:
        """By their index, the completions that are not too long."""
        items = {}
        for index, sample in enumerate(row.samples()[: len(row.completions)]):
            try:
                items[index] = replace(self.renderer.render(sample), text="", offsets=None)
            except TooLong:
                dropped[f"completions over {self.renderer.max_length} tokens"] += 1
            except ItemError as error:
                error.index = index
                raise
        return items

    def build(self, row: Row, items: dict[int, Rendered], flip: bool = False) -> Example | str:
        if self.settings.objectives:
            return self._rated(row, items)
        builders = {"bt": self._ranked, "orm": self._graded, "prm": self._stepwise}
        return builders[self.renderer.spec.kind](row, items, flip)

    def _ranked(self, row: Row, items: dict[int, Rendered], flip: bool) -> Example | str:
        if row.pairs is None and row.ratings is None and row.label is None:
            raise ItemError("it has no preference, rating or outcome to train a bt on")
        if len(row.completions) == 1:
            return "rows with their prompt's only answer, which an orm can learn from"
        ties = set(row.ties() if self.settings.ties else [])
        pairs = [(a, b) for a, b in (*row.preferences(), *ties) if a in items and b in items]
        if not pairs:
            if len(items) < len(row.completions):
                return "rows with no pair left"
            return "rows with nothing but ties"
        pairs = [(a, b) for a, b in pairs if not np.array_equal(items[a].ids, items[b].ids)]
        if not pairs:
            return "rows whose chosen and rejected are the same"

        kept = sorted({index for pair in pairs for index in pair})
        places = {index: place for place, index in enumerate(kept)}
        beats, margins = np.zeros((2, len(kept), len(kept)), dtype=np.float32)
        for a, b in pairs:
            winner, loser = places[a], places[b]
            if flip:
                winner, loser = loser, winner
            if (a, b) in ties:
                beats[winner, loser] = beats[loser, winner] = TIE
            else:
                beats[winner, loser] = 1
                margins[winner, loser] = self._margin(row, a, b)
        lengths = None
        if self.settings.length_control:
            lengths = np.log1p([len(sample.written) for sample in row.samples()], dtype=np.float32)[kept]
        return Example([items[index] for index in kept], beats, margins, lengths)

    def _margin(self, row: Row, better: int, worse: int) -> float:
        least = self.settings.margin if row.margin is None else row.margin
        lead = 0.0
        if row.ratings:
            lead = (row.ratings[better] or 0) - (row.ratings[worse] or 0)
        return least + self.settings.rating_margin * lead

    def _rated(self, row: Row, items: dict[int, Rendered]) -> Example | str:
        columns = [row.attributes[column_key(name)] for name in self.settings.objectives]
        ratings = np.array(columns, dtype=np.float32).T
        kept = [index for index in items if not np.isnan(ratings[index]).all()]
        if not kept:
            return "rows with no rating"
        # The order of the totals is only for the accuracy that is logged.
        weights = np.array(list(self.settings.objectives.values()))
        totals = (ratings[kept] @ weights).round(6)
        beats = (totals[:, None] > totals).astype(np.float32)
        return Example([items[index] for index in kept], beats, np.zeros_like(beats), ratings=ratings[kept])

    def _graded(self, row: Row, items: dict[int, Rendered], flip: bool) -> Example | str:
        if row.label is None and row.ratings == [None]:
            return "rows with no label"
        if row.label is None:
            raise ItemError("it does not say which completions are correct, which an orm needs")
        targets = []
        for index, item in items.items():
            is_right = row.label[index]
            if flip:
                is_right = not is_right
            targets.append(np.full(len(item.positions), is_right, np.float32))
        return Example(list(items.values()), np.concatenate(targets))

    def _stepwise(self, row: Row, items: dict[int, Rendered], flip: bool) -> Example | str:
        if row.labels is None:
            raise ItemError("it has no labels for steps, which a prm needs")
        kept = []
        targets = []
        for index, item in items.items():
            judged = {step: label for step, label in enumerate(row.labels[index]) if label is not None}
            if judged:
                kept.append(replace(item, positions=item.positions[list(judged)]))
                targets += [step_target(label, self.three_valued) for label in judged.values()]
        if not kept:
            return "rows with no label"
        wrong, neutral, correct = np.array(targets, dtype=np.float32).T
        if flip:
            wrong, correct = correct, wrong
        classes = self.renderer.spec.classes
        if "neutral" not in classes:
            correct = neutral + correct
        shares = {"wrong": wrong, "neutral": neutral, "correct": correct}
        return Example(kept, np.stack([shares[name] for name in classes], axis=1))
