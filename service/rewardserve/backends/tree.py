"""The prefix tree: each distinct token of many sequences gets one slot, a row of keys and values."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rewardserve.model.arrays import Ints, common_prefix, ints


class Run(NamedTuple):
    """Consecutive tokens of one sequence that go through the backbone together."""

    ids: Ints
    slots: Ints
    """The slot of every token from the sequence's start to the run's end: all that the run attends to."""
    forks: Sequence[int] = ()
    """After how many of the sequence's tokens later batches may go on. The most needed come first."""

    @property
    def start(self) -> int:
        return len(self.slots) - len(self.ids)


@dataclass(slots=True, eq=False)
class Node:
    """A stretch of tokens with no branch in it. The root has none."""

    ids: Ints = field(default_factory=lambda: ints([]))
    slots: Ints = field(default_factory=lambda: ints([]))
    parent: "Node | None" = None
    children: dict[int, "Node"] = field(default_factory=dict)

    def descend(self, ids: Ints) -> tuple["Node", Ints]:
        """The node that ends the longest stored prefix of `ids`, and that prefix's slots."""
        node = self
        slots = [self.slots]
        depth = 0
        while depth < len(ids):
            child = node.children.get(int(ids[depth]))
            if child is None:
                break
            shared = common_prefix(child.ids, ids[depth:])
            if shared < len(child.ids):
                child = node._split(child, shared)
            node = child
            slots.append(node.slots)
            depth += shared
        return node, np.concatenate(slots)

    def attach(self, ids: Ints, slots: Ints) -> "Node":
        # Copies, since a view would keep a whole sequence alive for the sake of its tail.
        child = Node(ids.copy(), slots.copy(), self)
        self.children[int(ids[0])] = child
        return child

    def detach(self) -> "Node":
        """Takes this leaf out of the tree, and gives its parent."""
        assert self.parent is not None and not self.children
        del self.parent.children[int(self.ids[0])]
        return self.parent

    def _split(self, child: "Node", length: int) -> "Node":
        """`child` keeps its end, so whoever holds it still holds the same sequence."""
        upper = self.attach(child.ids[:length], child.slots[:length])
        child.ids = child.ids[length:].copy()
        child.slots = child.slots[length:].copy()
        child.parent = upper
        upper.children[int(child.ids[0])] = child
        return upper


def fold(sequences: Sequence[Ints]) -> tuple[list[Run], list[Ints]]:
    """The runs that cover each distinct token once, and each sequence's slots. Slots count rows of the runs."""
    root = Node()
    runs = []
    sequence_slots = []
    rows = 0
    for ids in sequences:
        node, slots = root.descend(ids)
        new_ids = ids[len(slots) :]
        if len(new_ids):
            new_slots = np.arange(rows, rows + len(new_ids))
            rows += len(new_ids)
            node.attach(new_ids, new_slots)
            slots = np.concatenate([slots, new_slots])
            runs.append(Run(new_ids, slots))
        sequence_slots.append(slots)
    return runs, sequence_slots
