"""Rows with one answer each become a row for each prompt, wherever they lie."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from rewardserve.data.sample import task_key
from rewardserve.model.arrays import Ints
from rewardtrain.data.rows import Row

MOST_ANSWERS = 64
"""A log may have thousands of answers to "Hi". Their pairs would grow as the square, and one pass must hold them."""


def group_key(row: Row) -> bytes:
    """16 bytes, which only the rows that belong together share."""
    if not row.lone:
        return row.line.to_bytes(16)
    return task_key(replace(row.samples()[0], reference=row.reference))


def groups_of(keys: NDArray[np.bytes_]) -> Iterator[Ints]:
    """The indices of equal keys, in the order of each group's first."""
    _, firsts, groups, sizes = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    members, ends = np.argsort(groups, kind="stable"), np.cumsum(sizes)
    for group in np.argsort(firsts):
        own = members[ends[group] - sizes[group] : ends[group]]
        parts = -(-len(own) // MOST_ANSWERS)
        if parts > 1:  # Files are often sorted by label, or take turns, and each part should have both.
            own = np.random.default_rng(0).permutation(own)
        yield from np.array_split(own, parts) if parts > 1 else [own]


def joined(rows: Sequence[Row]) -> Row:
    if len(rows) == 1:
        return rows[0]
    graded = [row.label[0] for row in rows if row.label]
    ratings = [row.ratings[0] if row.ratings else None for row in rows]
    if len(graded) < len(rows) and all(rating is None for rating in ratings):  # Some have no vote.
        ratings = [float(row.label[0]) if row.label else None for row in rows]
    lists = {
        "completions": [row.completions[0] for row in rows],
        "label": graded if len(graded) == len(rows) else None,
        "ratings": ratings if any(rating is not None for rating in ratings) or not graded else None,
        "attributes": {name: [row.attributes[name][0] for row in rows] for name in rows[0].attributes},
        "lines": [row.line for row in rows],
    }
    return rows[0].model_copy(update=lists)


def grouped(rows: Sequence[Row]) -> list[Row]:
    keys = np.array([group_key(row) for row in rows], dtype="S16")
    return [joined([rows[n] for n in group]) for group in groups_of(keys)]
