"""Cuts a batch's attention into dense blocks, so that no mask spans the batch and few scores are wasted.

Short runs are grouped, since a call costs more than the scores that they would waste on each other.
Long runs are cut into blocks of rows, each of which leaves out the keys that none of its rows can see.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rewardserve.backends.tree import Run
from rewardserve.model.arrays import Ints, common_prefix

_EVERY_RUN = -1


class Tiling(NamedTuple):
    rows: int
    """The most queries in a block."""
    call_cost: int
    """How many scores take as long as one more call."""


class Block(NamedTuple):
    rows: slice
    """Of the batch's tokens."""
    columns: slice
    """Of the group's slots."""
    hidden: NDArray[np.bool_]
    """Which of the last columns each row must not see. Every row sees those before them."""


class Group(NamedTuple):
    slots: Ints
    blocks: list[Block]


def plan_groups(runs: Sequence[Run], window: int | None, tiling: Tiling) -> Iterator[Group]:
    row = 0
    for members, shared in _neighbours(runs, tiling):
        yield _group(members, shared, row, window, tiling.rows)
        row += sum(len(run.ids) for run in members)


def _neighbours(runs: Sequence[Run], tiling: Tiling) -> Iterator[tuple[list[Run], int]]:
    """The runs of each group, and how many slots all their paths start with."""
    members, rows, shared, lengths = [runs[0]], len(runs[0].ids), len(runs[0].path), len(runs[0].path)
    for run in runs[1:]:
        still_shared = common_prefix(members[0].path[:shared], run.path)
        apart = rows * (lengths - (len(members) - 1) * shared) + len(run.ids) * len(run.path)
        together = (rows + len(run.ids)) * (lengths + len(run.path) - len(members) * still_shared)
        if rows + len(run.ids) > tiling.rows or together > apart + tiling.call_cost:
            yield members, shared
            members, rows, lengths, still_shared = [], 0, 0, len(run.path)
        members.append(run)
        rows, shared, lengths = rows + len(run.ids), still_shared, lengths + len(run.path)
    yield members, shared


def _group(runs: list[Run], shared: int, first_row: int, window: int | None, most_rows: int) -> Group:
    slots = np.concatenate([runs[0].path[:shared], *(run.path[shared:] for run in runs)])
    key_places = np.concatenate([np.arange(shared), *(np.arange(shared, len(run.path)) for run in runs)])
    key_runs = np.repeat(np.arange(_EVERY_RUN, len(runs)), [shared, *(len(run.path) - shared for run in runs)])
    row_places = np.concatenate([np.arange(run.start, len(run.path)) for run in runs])
    row_runs = np.repeat(np.arange(len(runs)), [len(run.ids) for run in runs])

    blocks, count = [], -(-len(row_places) // most_rows)
    for n in range(count):
        top, bottom = n * len(row_places) // count, (n + 1) * len(row_places) // count
        places = row_places[top:bottom, None]
        earliest, latest = int(places.min()), int(places.max())
        # Among the shared slots, a column's number is its place.
        first = min(shared, max(0, earliest - window + 1)) if window else 0
        last = latest + 1 if len(runs) == 1 else len(slots)
        masked = slice(first if window and latest >= window else min(shared, earliest), last)
        hidden = key_places[masked] > places
        if len(runs) > 1:
            hidden |= (key_runs[masked] != _EVERY_RUN) & (key_runs[masked] != row_runs[top:bottom, None])
        if window:
            hidden |= key_places[masked] <= places - window
        blocks.append(Block(slice(first_row + top, first_row + bottom), slice(first, last), hidden))
    return Group(slots, blocks)
