"""The prefix cache's bookkeeping: which slot holds which token. The tensors are the runner's."""

from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rewardserve.backends.tree import Node
from rewardserve.model.arrays import Ints


class Claim(NamedTuple):
    """A sequence's slots, which cannot be evicted until it is released."""

    slots: Ints
    release: Callable[[], None]


class PrefixCache:
    """Keeps up to `keep` tokens that nothing claims. Claims may take it up to `capacity`.

    A sequence gets all its slots at once, and they become `ready` as batches compute them. So a long input
    in chunks, a cancelled one and a failed one are all the same case: slots that are not ready yet.
    """

    def __init__(self, capacity: int, keep: int) -> None:
        self.capacity = capacity
        self.keep = keep
        self.used = 0
        self.ready = np.zeros(capacity, dtype=bool)
        self._root = Node()
        # Those from `used` on are free. Freed slots go first, so memory that was never needed stays untouched.
        self._slots = np.arange(capacity)
        self._claims: Counter[Node] = Counter()
        self._unclaimed: OrderedDict[Node, None] = OrderedDict()

    @property
    def claims(self) -> int:
        return self._claims.total()

    def claim(self, ids: Ints) -> Claim | None:
        """None if other claims leave too little room."""
        node, slots = self._root.descend(ids)
        self._hold(node)
        missing = len(ids) - len(slots)
        if missing:
            self._evict_down_to(self.keep - missing)
            if self.used + missing > self.capacity:
                self._release(node)
                return None
            new_slots = self._slots[self.used : self.used + missing]
            self.used += missing
            self.ready[new_slots] = False
            parent = node
            node = parent.attach(ids[len(slots) :], new_slots)
            slots = np.concatenate([slots, new_slots])
            self._hold(node)
            self._release(parent)
        return Claim(slots, lambda: self._release(node))

    def _hold(self, node: Node) -> None:
        self._claims[node] += 1
        self._unclaimed.pop(node, None)

    def _release(self, node: Node) -> None:
        self._claims[node] -= 1
        if not self._claims[node]:
            del self._claims[node]
            self._unclaimed[node] = None
            self._evict_down_to(self.keep)

    def _evict_down_to(self, tokens: int) -> None:
        """Least recently used first. A node that has children goes when the last of them does."""
        while self.used > tokens and self._unclaimed:
            node, _ = self._unclaimed.popitem(last=False)
            if node.children or node is self._root:
                continue
            self.used -= len(node.slots)
            self._slots[self.used : self.used + len(node.slots)] = node.slots
            parent = node.detach()
            if parent not in self._claims and parent not in self._unclaimed:
                self._unclaimed[parent] = None
                self._unclaimed.move_to_end(parent, last=False)
