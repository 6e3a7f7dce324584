"""Attention over the prefix tree in one Triton kernel, which reads keys and values where they lie in the store.

A tile is a few consecutive tokens of one run, times the query heads that share a key head. It walks its run's path
in blocks of keys. Blocks begin at position 0 whatever the batch, and a hidden key adds an exact zero. So a token's
sums always run in the same order, and give the same bits.

Shapes: T tokens; H heads, G key/value heads, D a head's width.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from rewardserve.backends.attention import Layer
from rewardserve.backends.tree import Run
from rewardserve.model.arrays import Ints

_LOG2_E = math.log2(math.e)
_LONGEST_GRID_SIDE = 65_535
TILE_FIELDS = 4


class Tiling(NamedTuple):
    rows: int
    tokens: int
    """In a tile. Where the heads do not divide its rows, the last rows idle."""
    keys: int
    stages: int
    """How many blocks of keys are on their way at once."""


def choose_tiling(heads: int, key_heads: int, width: int, itemsize: int, shared_memory: int) -> Tiling:
    """The first that fits in `shared_memory` bytes. On an H100, larger tiles were within 10% of the first."""
    sharing, row_bytes = heads // key_heads, _room(width) * itemsize
    on_tensor_cores = itemsize == 2  # Without them, larger tiles run out of registers.
    rows = max(64 if on_tensor_cores else 16, triton.next_power_of_2(sharing))
    for keys, stages in [(64, 3), (64, 2), (32, 2)] if on_tensor_cores else []:
        if (rows + 2 * keys * stages) * row_bytes + rows * keys * itemsize <= shared_memory:
            return Tiling(rows, rows // sharing, keys, stages)
    return Tiling(rows, rows // sharing, 16, 2)


def plan_tiles(runs: Sequence[Run], tiling: Tiling) -> Ints:
    """What the kernel reads: the number of tiles, the tiles, and then the runs' paths.

    A tile is its first row in the batch, its tokens, where its run's path starts here, and its first position.
    """
    lengths, depths = np.array([[len(run.ids), len(run.path)] for run in runs]).T
    counts = -(-lengths // tiling.tokens)
    run = np.repeat(np.arange(len(runs)), counts)
    offset = (np.arange(len(run)) - _starts(counts)[run]) * tiling.tokens
    tiles = [
        _starts(lengths)[run] + offset,
        np.minimum(tiling.tokens, lengths[run] - offset),
        _starts(depths)[run] + 1 + TILE_FIELDS * len(run),
        (depths - lengths)[run] + offset,
    ]
    # A run's last tiles take longest, so they start first.
    return np.concatenate([[len(run)], np.stack(tiles, axis=1)[::-1].ravel(), *(run.path for run in runs)])


def attend_in_place(layer: Layer, tiling: Tiling, plan: Tensor, q_THD: Tensor, keys: Tensor, values: Tensor) -> None:
    """Writes over the queries. The launch depends on T alone, so one CUDA graph serves any runs and any context."""
    (tokens, heads, width), key_heads = q_THD.shape, keys.shape[1]
    # Twice, since each run's last tile is only partly filled. A program takes more tiles if there are still more.
    programs = min(2 * triton.cdiv(tokens, tiling.tokens), _LONGEST_GRID_SIDE)
    _tree_attention[key_heads, programs](
        q_THD,
        keys,
        values,
        plan,
        (layer.softcap or layer.scale) * _LOG2_E,
        layer.scale / (layer.softcap or 1),
        H=heads,
        G=key_heads,
        D=width,
        D_ROOM=_room(width),
        ROWS=tiling.rows,
        KEYS=tiling.keys,
        WINDOW=layer.window or 0,
        CAPPED=bool(layer.softcap),
        num_warps=4,
        num_stages=tiling.stages,
    )


def _starts(lengths: Ints) -> Ints:
    return np.cumsum(lengths) - lengths


def _room(width: int) -> int:
    return int(max(16, triton.next_power_of_2(width)))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def _load_heads(pointers: tl.tensor, D: tl.constexpr, D_ROOM: tl.constexpr) -> tl.tensor:
    if D == D_ROOM:
        heads = tl.load(pointers)
    else:
        heads = tl.load(pointers, (tl.arange(0, D_ROOM) < D)[None, :], 0.0)
    return heads


@triton.jit
def _tree_attention(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Plan: tl.tensor,
    exp2_scale: tl.tensor,
    cap_scale: tl.tensor,
    H: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    D_ROOM: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    CAPPED: tl.constexpr,
) -> None:
    SHARING: tl.constexpr = H // G
    group = tl.program_id(0)
    token, head = tl.arange(0, ROWS) // SHARING, group * SHARING + tl.arange(0, ROWS) % SHARING
    channel, key = tl.arange(0, D_ROOM), tl.arange(0, KEYS)
    for tile in range(tl.program_id(1), tl.load(Plan), tl.num_programs(1)):
        fields = Plan + 1 + 4 * tile
        first_row, count, path, depth = tl.load(fields), tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3)
        queries = Q + ((first_row + token).to(tl.int64) * H + head)[:, None] * D + channel[None, :]
        real = (token < count)[:, None] & (channel < D)[None, :]
        q = tl.load(queries, real, 0.0)
        position, last = (depth + token)[:, None], depth + count - 1

        # Keys from `begin` to `masked_from` are seen by every row. Those from there to `last` need a mask.
        begin, masked_from = 0, depth // KEYS * KEYS
        if WINDOW:
            begin = tl.maximum(depth - WINDOW + 1, 0) // KEYS * KEYS
            masked_from = begin
        # `top` is finite from the start, so that a block which a row cannot see gives it no NaN.
        top = tl.full([ROWS], -1e30, tl.float32)
        total, out = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, D_ROOM], tl.float32)
        for masked in tl.static_range(1 if WINDOW else 0, 2):
            for start in range(masked_from if masked else begin, last + 1 if masked else masked_from, KEYS):
                slot = tl.load(Plan + path + (tl.minimum(start + key, last) if masked else start + key))
                stored = (slot.to(tl.int64) * G + group)[:, None] * D + channel[None, :]
                scores = tl.dot(q, tl.trans(_load_heads(K + stored, D, D_ROOM)), input_precision="ieee")
                if CAPPED:
                    scores = tanh(scores * cap_scale)
                if masked:
                    seen = (start + key)[None, :] <= position
                    if WINDOW:
                        seen = seen & ((start + key)[None, :] > position - WINDOW)
                    scores = tl.where(seen, scores, float("-inf"))
                new_top = tl.maximum(top, tl.max(scores, 1) * exp2_scale)
                weights = tl.math.exp2(tl.fma(scores, exp2_scale, -new_top[:, None]))
                fade = tl.math.exp2(top - new_top)
                total, top = total * fade + tl.sum(weights, 1), new_top
                v = _load_heads(V + stored, D, D_ROOM)
                out = tl.dot(weights.to(q.dtype), v, out * fade[:, None], input_precision="ieee")
        tl.store(queries, (out / total[:, None]).to(q.dtype), real)
