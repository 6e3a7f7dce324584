"""Rows with one answer each become a row for each prompt, wherever they lie."""

import math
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
    by_group = np.argsort(groups, kind="stable")
    ends = np.cumsum(sizes)
    for group in np.argsort(firsts):
        members = by_group[ends[group] - sizes[group] : ends[group]]
        if len(members) <= MOST_ANSWERS:
            yield members
        else:
            # Files are often sorted by label, or take turns, and each part should have both.
            shuffled = np.random.default_rng(0).permutation(members)
            yield from np.array_split(shuffled, math.ceil(len(members) / MOST_ANSWERS))


def joined(rows: Sequence[Row]) -> Row:
    if len(rows) == 1:
        return rows[0]
    labels = [row.label[0] for row in rows if row.label]
    lists = {
        "completions": [row.completions[0] for row in rows],
        "label": labels if len(labels) == len(rows) else None,
        "ratings": _joined_ratings(rows),
        "attributes": {name: [row.attributes[name][0] for row in rows] for name in rows[0].attributes},
        "lines": [row.line for row in rows],
    }
    return rows[0].model_copy(update=lists)


def _joined_ratings(rows: Sequence[Row]) -> list[float | None] | None:
    ratings = [row.ratings[0] if row.ratings else None for row in rows]
    if any(rating is not None for rating in ratings):
        return ratings
    if all(row.label for row in rows):
        return None
    # Some rows have no vote. Labels cannot have gaps, so the votes become ratings, which can.
    return [float(row.label[0]) if row.label else None for row in rows]


def grouped(rows: Sequence[Row]) -> list[Row]:
    keys = np.array([group_key(row) for row in rows], dtype="S16")
    return [joined([rows[index] for index in group]) for group in groups_of(keys)]
