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
    """For each example, its `_SIZES`: its distinct tokens, those of its longest item, the positions that are read, the
    terms of its loss, and its row's line and place."""
    trained: int
    """How many of the first examples are trained on. The rest are held out."""
    three_valued: bool
    digest: str
    length_slope: float
    """Under length control: what the logarithm of an answer's length adds to its log-odds of winning."""
    accounts: dict[str, str]
    """For training and for validation, in words: how many rows are used, and what was dropped."""

    def load(self, numbers: Iterable[int]) -> list[Example]:
        return [replace(self.examples[number], number=int(number)) for number in numbers]


class _Packed(NamedTuple):
    """A pickled example, with all that the course needs to know of it, so that only a worker spends time on it."""

    pickled: bytes
    content: bytes
    sizes: tuple[float, ...]
    pairs: int
    leads: dict[float, float]
    """The weight of its wins, by the winner's lead in length."""
    rated: set[int]
    """The objectives that it has a rating for."""


class _Made(NamedTuple):
    """What a worker makes of one group of rows."""

    rows: int
    dropped: dict[str, int]
    variants: list[_Packed | str]
    """The example as it is labelled, and if labels are flipped, reversed too. A string says why there is no example.
    Empty if no completion is left."""

    def draw(self, flip_share: float, rng: random.Random) -> _Packed | str | None:
        if not self.variants:
            return None
        if rng.random() < flip_share:
            return self.variants[1]
        return self.variants[0]


class _Part:
    """What is known of the examples for training, or of the held-out ones, once they have all been added."""

    def __init__(self) -> None:
        self.digest = hashlib.sha256()
        self.rows = 0
        self.used = 0
        self.pairs = 0
        self.dropped: Counter[str] = Counter()
        self.leads: Counter[float] = Counter()
        self.rated: set[int] = set()

    def add(self, made: _Made, variant: _Packed | str | None) -> None:
        self.rows += made.rows
        self.dropped.update(made.dropped)
        if isinstance(variant, str):
            self.dropped[variant] += made.rows
        elif variant:
            self.used += made.rows
            self.pairs += variant.pairs
            self.digest.update(variant.content)
            self.leads.update(variant.leads)
            self.rated |= variant.rated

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
    settings = maker.settings
    training = _Part()
    held_out = _Part()
    examples: Spool[Example] = Spool(file)

    def render(part: _Part, numbers: Ints, source: str, flip_share: float) -> Iterator[tuple[float, ...]]:
        """Appends each example to the spool, and yields its sizes."""
        groups = _row_groups(split, numbers, maker.renderer.spec.kind)
        make = partial(_make, split, maker, source, bool(flip_share))
        rng = random.Random(settings.seed)
        progress = progress_of("rendering", total=len(numbers))
        with progress, closing(in_parallel(make, groups)) as results:
            for made in results:
                variant = made.draw(flip_share, rng)
                part.add(made, variant)
                progress.update(made.rows)
                if isinstance(variant, _Packed):
                    append(variant.pickled)
                    yield variant.sizes

    held_out_source = settings.validation_data or settings.data
    with examples.filling() as append:
        training_sizes = np.fromiter(render(training, split.training, settings.data, settings.flip_labels), _SIZES)
        held_out_sizes = np.fromiter(render(held_out, split.held_out, held_out_source, flip_share=0), _SIZES)
    if not len(training_sizes):
        raise SetupError(f"{settings.data} has no row to train on: {training.account}, and {held_out.rows} held out")
    for index, name in enumerate(settings.objectives):
        if index not in training.rated:
            raise SetupError(f"--objectives: no training row of {settings.data} has a rating for {name!r}")
    return Course(
        examples=examples,
        sizes=np.concatenate([training_sizes, held_out_sizes]),
        trained=len(training_sizes),
        three_valued=maker.three_valued,
        digest=training.digest.hexdigest(),
        length_slope=training.length_slope,
        accounts={"Trained on": training.account, "Validated on": held_out.account},
    )


def _row_groups(split: Split, numbers: Ints, kind: str) -> Iterable[Ints]:
    """The numbers of the rows that make each example."""
    if kind != "bt":  # An orm learns as much from an answer alone, and its batches count rows.
        return numbers[:, None]
    keys = split.facts["group"][numbers]
    return (numbers[members] for members in groups_of(keys))


def _make(split: Split, maker: ExampleMaker, source: str, also_flipped: bool, numbers: Ints) -> _Made:
    row = joined([split.rows[number] for number in numbers])
    dropped: Counter[str] = Counter()
    variants = []
    try:
        items = maker.render(row, dropped)
        if items:
            variants.append(maker.build(row, items))
            if also_flipped:
                variants.append(maker.build(row, items, flip=True))
    except ItemError as error:
        raise SetupError(f"{source} line {row.line_of(error.index or 0)}: {error}") from None
    place = split.facts["place"][numbers[0]]
    packed = [_pack(variant, row.line, place) for variant in variants]
    return _Made(len(numbers), dict(dropped), packed)


def _pack(example: Example | str, line: int, place: float) -> _Packed | str:
    if isinstance(example, str):
        return example
    longest = max(len(item.ids) for item in example.items)
    reads = sum(len(item.positions) for item in example.items)
    sizes = example.tokens, longest, reads, example.terms, line, place
    rated: set[int] = set()
    if example.ratings is not None:
        _, objectives = np.isfinite(example.ratings).nonzero()
        rated.update(objectives.tolist())
    return _Packed(pickle.dumps(example), example.content, sizes, example.pairs, _length_leads(example), rated)


def _length_leads(example: Example) -> dict[float, float]:
    if example.lengths is None:
        return {}
    leads: dict[float, float] = defaultdict(float)
    shares = example.targets / example.targets.sum()
    for better, worse in zip(*shares.nonzero(), strict=True):
        lead = float(example.lengths[better] - example.lengths[worse])
        leads[round(lead, 3)] += float(shares[better, worse])  # Rounded, so that there are few of them.
    return dict(leads)
