"""Cuts a batch's attention into dense blocks, so that no mask spans the batch and few scores are wasted.

Short runs are grouped, since a call costs more than the scores that they would waste on each other.
Long runs are cut into blocks of rows, each of which leaves out the keys that none of its rows can see.
"""

import math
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
    """The runs of each group, and how many slots all of them start with."""
    members = [runs[0]]
    rows = len(runs[0].ids)
    shared = len(runs[0].slots)
    total_context = len(runs[0].slots)
    for run in runs[1:]:
        still_shared = common_prefix(members[0].slots[:shared], run.slots)
        # A group holds the slots that its runs share only once.
        keys = total_context - (len(members) - 1) * shared
        keys_together = total_context + len(run.slots) - len(members) * still_shared
        rows_together = rows + len(run.ids)
        scores_apart = rows * keys + len(run.ids) * len(run.slots)
        scores_together = rows_together * keys_together
        if rows_together > tiling.rows or scores_together > scores_apart + tiling.call_cost:
            yield members, shared
            members = [run]
            rows = len(run.ids)
            shared = len(run.slots)
            total_context = len(run.slots)
        else:
            members.append(run)
            rows = rows_together
            shared = still_shared
            total_context += len(run.slots)
    yield members, shared


def _group(runs: list[Run], shared: int, first_row: int, window: int | None, most_rows: int) -> Group:
    """Its keys are the `shared` slots and then the rest of each run's, so a shared key's column is its position."""
    slots = np.concatenate([runs[0].slots[:shared], *(run.slots[shared:] for run in runs)])
    key_positions = np.concatenate([np.arange(shared), *(np.arange(shared, len(run.slots)) for run in runs)])
    key_runs = np.repeat(np.arange(_EVERY_RUN, len(runs)), [shared, *(len(run.slots) - shared for run in runs)])
    row_positions = np.concatenate([np.arange(run.start, len(run.slots)) for run in runs])
    row_runs = np.repeat(np.arange(len(runs)), [len(run.ids) for run in runs])

    blocks = []
    for top, bottom in _even_parts(len(row_positions), most_rows):
        positions = row_positions[top:bottom, None]
        earliest = int(positions.min())
        latest = int(positions.max())
        first_column = 0
        first_masked = min(shared, earliest)
        if window and latest >= window:
            first_column = min(shared, max(0, earliest - window + 1))
            first_masked = first_column
        end_column = latest + 1 if len(runs) == 1 else len(slots)
        masked = slice(first_masked, end_column)

        hidden = key_positions[masked] > positions
        if len(runs) > 1:
            hidden |= (key_runs[masked] != _EVERY_RUN) & (key_runs[masked] != row_runs[top:bottom, None])
        if window:
            hidden |= key_positions[masked] <= positions - window
        rows = slice(first_row + top, first_row + bottom)
        blocks.append(Block(rows, slice(first_column, end_column), hidden))
    return Group(slots, blocks)


def _even_parts(rows: int, most_rows: int) -> list[tuple[int, int]]:
    """The start and the end of each of the fewest parts that hold the rows."""
    count = math.ceil(rows / most_rows)
    return [(part * rows // count, (part + 1) * rows // count) for part in range(count)]
