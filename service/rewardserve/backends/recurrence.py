"""Recurrent layers over a prefix tree. Each distinct token goes through once, and a branch starts from a state.

A state is as large as some thousand tokens' keys, so only those at a run's `forks` outlive their batch.

Shapes: T tokens in the batch; B segments of up to L tokens in a call; C inputs of a token.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, pairwise, zip_longest
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from rewardserve.backends.attention import to_device
from rewardserve.backends.store import Store
from rewardserve.backends.tree import Run

_NO_SLOT = -1
# The kernels work in chunks of this many tokens, so shorter segments cost as much.
_CHUNK = 64
# The most tokens in one call. Its float32 temporaries are many times its inputs, and should fit in a CPU's caches.
_CPU_TOKENS = 256
_GPU_TOKENS = 8192

State = tuple[Tensor, Tensor]
"""What a layer remembers, and its latest inputs."""


class Rule(Protocol):
    """One recurrent layer's part that looks back."""

    number: int

    def __call__(self, x_BLC: Tensor, lengths_B: Tensor, states: State | None) -> tuple[Tensor, State]:
        """The outputs, and each segment's state after so many tokens. The rest is padding, and holds zeros."""


class Recurs(Protocol):
    def recur(self, rule: Rule, x_TC: Tensor) -> Tensor:
        """Each token's outputs, after its ancestors."""


class _Segment(NamedTuple):
    """Part of a run, with no branch in it."""

    rows: range
    parent: int
    """The slot before its first."""
    last: int


class _Call(NamedTuple):
    segments: list[_Segment]
    rows_BL: Tensor
    lengths_B: Tensor


class Recurrence:
    """The recurrence of one batch. Each run follows a token of the batch, or one whose state the `store` has."""

    def __init__(self, runs: Sequence[Run], device: torch.device, store: Store | None = None) -> None:
        self._store = store
        self._on_cpu = device.type == "cpu"
        self._most_tokens = _CPU_TOKENS if self._on_cpu else _GPU_TOKENS
        forks = _forks(runs)[: store.most_states] if store else []
        self._segments = list(_cut(runs, forks, self._most_tokens))
        self._parents = {segment.parent for segment in self._segments}
        self._fork_states: dict[int, dict[int, State]] = {slot: {} for slot in reversed(forks)}
        self._start_states: dict[int, dict[int, State]] = {}
        if store:
            self._start_states = self._make_room(store, runs)
        self._plan_on = cache(self._plan)

    def recur(self, rule: Rule, x_TC: Tensor) -> Tensor:
        calls, order_T = self._plan_on(x_TC.device)
        padded = torch.cat([x_TC, torch.zeros_like(x_TC[:1])])
        states = {slot: layers[rule.number] for slot, layers in self._start_states.items()}
        outputs = []
        for segments, rows_BL, lengths_B in calls:
            before = _states_before(segments, states)
            output, (memories, inputs) = rule(padded[rows_BL], lengths_B, before)
            outputs.append(output.flatten(0, 1))
            for row, segment in enumerate(segments):
                if segment.last in self._parents or segment.last in self._fork_states:
                    # Copies, since a view would keep every segment's state alive.
                    states[segment.last] = memories[row].clone(), inputs[row].clone()
        for slot, layers in self._fork_states.items():
            layers[rule.number] = states[slot]
        return torch.cat(outputs).index_select(0, order_T)

    def remember(self) -> None:
        """Puts the states at the forks into the store. Call it once every layer has run."""
        if self._store:
            self._store.states.update(self._fork_states)

    def _make_room(self, store: Store, runs: Sequence[Run]) -> dict[int, dict[int, State]]:
        """Gives the states that the batch starts from."""
        written = np.concatenate([run.slots[run.start :] for run in runs])
        for slot in np.intersect1d(list(store.states), written).tolist():
            del store.states[slot]  # Its slot may now hold another token.
        start_states = {slot: store.states[slot] for slot in self._parents & store.states.keys()}
        for slot in start_states:
            store.states.move_to_end(slot)
        while len(store.states) + len(self._fork_states) > store.most_states:
            store.states.popitem(last=False)
        return start_states

    def _plan(self, device: torch.device) -> tuple[list[_Call], Tensor]:
        """The calls, and where among their outputs each of the batch's tokens is."""
        tokens = self._segments[-1].rows.stop
        calls = []
        rows_of_calls = []
        for segments in self._alike():
            lengths = np.array([len(segment.rows) for segment in segments])
            first_rows = np.array([segment.rows.start for segment in segments])
            offsets = np.arange(lengths.max())
            # Padding reads the row of zeros that follows the batch's tokens.
            rows = np.where(offsets < lengths[:, None], first_rows[:, None] + offsets, tokens).ravel()
            rows_of_calls.append(rows)
            device_rows, lengths_B = to_device([rows, lengths], device)
            calls.append(_Call(segments, device_rows.view(len(segments), -1), lengths_B))
        order = np.argsort(np.concatenate(rows_of_calls))[:tokens]
        [order_T] = to_device([order], device)
        return calls, order_T

    def _alike(self) -> Iterator[list[_Segment]]:
        """Segments of one depth and like length go together."""
        depths: dict[int, int] = {}
        alike = defaultdict(list)
        for segment in self._segments:
            depth = depths.get(segment.parent, 0) + 1
            depths[segment.last] = depth
            chunks = math.ceil(len(segment.rows) / _CHUNK)
            if not self._on_cpu:  # Up to a power of two, since on a GPU a call costs more than its padding.
                chunks = 1 << (chunks - 1).bit_length()
            alike[depth, chunks].append(segment)
        for (_, chunks), segments in sorted(alike.items()):
            per_call = self._most_tokens // (chunks * _CHUNK)
            for first in range(0, len(segments), per_call):
                yield segments[first : first + per_call]


def _forks(runs: Sequence[Run]) -> list[int]:
    """The slots of the forks that lie in this batch: each run's most needed, then each run's second, and so on."""
    by_run = []
    for run in reversed(runs):  # The last comes first, since only it can be unfinished.
        lengths = [length for length in run.forks if run.start < length <= len(run.slots)]
        by_run.append([int(run.slots[length - 1]) for length in lengths])
    by_need = chain.from_iterable(zip_longest(*by_run))
    return list(dict.fromkeys(slot for slot in by_need if slot is not None))


def _parent_slot(run: Run) -> int:
    return int(run.slots[run.start - 1]) if run.start else _NO_SLOT


def _cut(runs: Sequence[Run], forks: list[int], longest: int) -> Iterator[_Segment]:
    """Parents come first, as they do among the runs."""
    cut_after = {*forks, *(_parent_slot(run) for run in runs if run.start)}
    row = 0
    for run in runs:
        slots = [_parent_slot(run), *run.slots[run.start :].tolist()]
        cuts = [offset for offset, slot in enumerate(slots) if slot in cut_after]
        edges = sorted({0, *cuts, len(run.ids)})
        for top, bottom in pairwise(edges):
            for start in range(top, bottom, longest):
                end = min(start + longest, bottom)
                yield _Segment(range(row + start, row + end), slots[start], slots[end])
        row += len(run.ids)


def _states_before(segments: list[_Segment], states: dict[int, State]) -> State | None:
    """The parents' states, stacked, with zeros where a sequence starts. None if every segment starts one."""
    parents = [segment.parent for segment in segments if segment.parent != _NO_SLOT]
    if not parents:
        return None
    like_memory, like_inputs = states[parents[0]]
    before = []
    for segment in segments:
        if segment.parent == _NO_SLOT:
            before.append((torch.zeros_like(like_memory), torch.zeros_like(like_inputs)))
        else:
            before.append(states[segment.parent])
    memories, inputs = zip(*before, strict=True)
    return torch.stack(memories), torch.stack(inputs)
