"""Driving an engine by hand, and the inputs of its property tests."""

import threading
from concurrent.futures import Executor
from contextlib import contextmanager

import numpy as np
from hypothesis import strategies as st

from rewardserve.backends.packed import PackedBackend
from rewardserve.model.arrays import ints
from rewardserve.model.rendered import Rendered

LONGEST = 24


def before_each_pass(monkeypatch, action):
    """`action` gets the pass's ids."""
    start = PackedBackend.start

    def watched(self, runs, wide=False):
        action(np.concatenate([run.ids for run in runs]))
        return start(self, runs, wide)

    monkeypatch.setattr(PackedBackend, "start", watched)


@contextmanager
def model_held(monkeypatch):
    go = threading.Event()
    before_each_pass(monkeypatch, lambda _: not go.wait(60))
    try:
        yield
    finally:
        go.set()


class ByHand(Executor):
    """A worker that runs a batch only when told to."""

    def __init__(self):
        self.steps = []

    def submit(self, step):
        self.steps.append(step)

    def run(self, most=10_000):
        for _ in range(most):
            if self.steps:
                self.steps.pop(0)()


@st.composite
def forests(draw):
    """Sequences that copy, cut and extend one another."""
    sequences = [[]]
    for _ in range(draw(st.integers(1, 10))):
        parent = draw(st.sampled_from(sequences))
        stem = parent[: draw(st.integers(0, LONGEST))]
        sequences.append((stem + draw(st.lists(st.integers(5, 8), min_size=not stem, max_size=14)))[:LONGEST])
    return draw(st.permutations(sequences[1:]))


def distinct(sequences):
    return len({tuple(sequence[: n + 1]) for sequence in sequences for n in range(len(sequence))})


def item(sequence, positions=None):
    return Rendered(ints(sequence), np.arange(len(sequence)) if positions is None else ints(positions))
