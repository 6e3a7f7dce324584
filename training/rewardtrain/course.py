"""A run's examples, rendered on all the cores and kept on disk. Only a few numbers for each stay in memory."""

import hashlib
import pickle
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rewardserve.errors import ItemError, SetupError
from rewardserve.model.arrays import Ints
from rewardtrain.data.groups import groups_of, joined
from rewardtrain.examples import Example, ExampleMaker
from rewardtrain.logistic import fit_logistic
from rewardtrain.parallel import in_parallel, progress_of
from rewardtrain.split import Split
from rewardtrain.spool import Spool

_SIZES = np.dtype(
    [("tokens", "i4"), ("longest", "i4"), ("reads", "i4"), ("terms", "i4"), ("line", "i4"), ("place", "f4")]
)


@dataclass(frozen=True)
class Course:
    examples: Spool[Example]
    sizes: NDArray[Any]
    """For each example: its distinct tokens, those of its longest item, the positions that are read, and so on."""
    trained: int
    """How many of the first examples are trained on. The rest are held out."""
    three_valued: bool
    digest: str
    length_slope: float
    """Under length control: what the logarithm of an answer's length adds to its log-odds of winning."""
    accounts: dict[str, str]
    """Of the rows that are used, and of what was dropped."""

    def load(self, numbers: Iterable[int]) -> list[Example]:
        return [replace(self.examples[number], number=int(number)) for number in numbers]


class _Packed(NamedTuple):
    """An example, with all that is asked of it here, so that only a worker spends time on it."""

    pickled: bytes
    content: bytes
    sizes: tuple[float, ...]
    pairs: int
    leads: dict[float, float]
    """The weight of its wins, by the winner's lead in length."""
    rated: set[int]
    """The objectives that it has a rating for."""


class _Made(NamedTuple):
    rows: int
    dropped: dict[str, int]
    ways: list[_Packed | str]
    """As it is labelled, and if labels are flipped, reversed too. Empty if no completion is left."""


class _Part:
    """What is known of the examples for training, or of the held-out ones, once they have all been added."""

    def __init__(self) -> None:
        self.digest, self.rows, self.used, self.pairs = hashlib.sha256(), 0, 0, 0
        self.dropped: Counter[str] = Counter()
        self.leads: Counter[float] = Counter()
        self.rated: set[int] = set()

    def add(self, made: _Made, way: _Packed | str | None) -> None:
        self.rows += made.rows
        self.dropped.update(made.dropped)
        if isinstance(way, str):
            self.dropped[way] += made.rows
        elif way:
            self.used, self.pairs = self.used + made.rows, self.pairs + way.pairs
            self.digest.update(way.content)
            self.leads.update(way.leads)
            self.rated |= way.rated

    @property
    def account(self) -> str:
        pairs = f", as {self.pairs} pairs" if self.pairs else ""
        dropped = "".join(f"; dropped {count} {reason}" for reason, count in self.dropped.items())
        return f"{self.used} of {self.rows} rows{pairs}{dropped}"

    @property
    def length_slope(self) -> float:
        leads, weights = np.array(list(self.leads.items())).reshape(-1, 2).T
        return float(fit_logistic(leads[:, None], np.ones_like(leads), weights)[0])


def make_course(split: Split, maker: ExampleMaker, file: Path) -> Course:
    settings, training, held_out = maker.settings, _Part(), _Part()
    examples: Spool[Example] = Spool(file)

    def kept(part: _Part, numbers: Ints, source: str, flip: float) -> Iterator[tuple[float, ...]]:
        # An orm learns as much from an answer alone, and its batches count rows.
        compared = maker.renderer.spec.kind == "bt"
        groups = (numbers[own] for own in groups_of(split.facts["group"][numbers])) if compared else numbers[:, None]
        make, chance = partial(_make, split, maker, source, bool(flip)), random.Random(settings.seed)
        progress = progress_of("rendering", total=len(numbers))
        with progress, closing(in_parallel(make, groups)) as results:
            for made in results:
                part.add(made, way := made.ways[chance.random() < flip] if made.ways else None)
                progress.update(made.rows)
                if isinstance(way, _Packed):
                    append(way.pickled)
                    yield way.sizes

    with examples.filling() as append:
        first = np.fromiter(kept(training, split.training, settings.data, settings.flip_labels), _SIZES)
        rest = np.fromiter(kept(held_out, split.held_out, settings.validation_data or settings.data, 0), _SIZES)
    if not len(first):
        raise SetupError(f"{settings.data} has no row to train on: {training.account}, and {held_out.rows} held out")
    if unrated := [name for place, name in enumerate(settings.objectives) if place not in training.rated]:
        raise SetupError(f"--objectives: no training row of {settings.data} has a rating for {unrated[0]!r}")
    accounts = {"Trained on": training.account, "Validated on": held_out.account}
    sizes, digest = np.concatenate([first, rest]), training.digest.hexdigest()
    return Course(examples, sizes, len(first), maker.three_valued, digest, training.length_slope, accounts)


def _make(split: Split, maker: ExampleMaker, source: str, both_ways: bool, numbers: Ints) -> _Made:
    row = joined([split.rows[number] for number in numbers])
    dropped: Counter[str] = Counter()
    try:
        items = maker.render(row, dropped)
        ways = [maker.build(row, items, flip) for flip in (False, True)[: 1 + both_ways]] if items else []
    except ItemError as error:
        raise SetupError(f"{source} line {row.line_of(error.index or 0)}: {error}") from None
    place = split.facts["place"][numbers[0]]
    packed = [way if isinstance(way, str) else _pack(way, row.line, place) for way in ways]
    return _Made(len(numbers), dict(dropped), packed)


def _pack(example: Example, line: int, place: float) -> _Packed:
    longest, reads = max(len(item.ids) for item in example.items), sum(len(item.positions) for item in example.items)
    leads: dict[float, float] = defaultdict(float)
    if example.lengths is not None:
        shares = example.targets / example.targets.sum()
        for better, worse in zip(*shares.nonzero(), strict=True):  # Rounded, so that there are few of them.
            leads[round(float(example.lengths[better] - example.lengths[worse]), 3)] += float(shares[better, worse])
    sizes = example.tokens, longest, reads, example.terms, line, place
    rated = set() if example.ratings is None else set(np.isfinite(example.ratings).nonzero()[1].tolist())
    return _Packed(pickle.dumps(example), example.content, sizes, example.pairs, dict(leads), rated)
