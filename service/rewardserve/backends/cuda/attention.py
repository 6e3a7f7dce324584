"""Attention over the prefix tree in one Triton kernel, which reads keys and values where they lie in the store.

A tile is a few consecutive tokens of one run, times the query heads that share a key head. It walks its run's slots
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
    sharing = heads // key_heads
    row_bytes = _room(width) * itemsize
    on_tensor_cores = itemsize == 2  # Without them, larger tiles run out of registers.
    least_rows = 64 if on_tensor_cores else 16
    rows = max(least_rows, triton.next_power_of_2(sharing))
    tokens = rows // sharing
    if on_tensor_cores:
        for keys, stages in [(64, 3), (64, 2), (32, 2)]:
            qkv_bytes = (rows + 2 * keys * stages) * row_bytes
            score_bytes = rows * keys * itemsize
            if qkv_bytes + score_bytes <= shared_memory:
                return Tiling(rows, tokens, keys, stages)
    return Tiling(rows, tokens, keys=16, stages=2)


def plan_tiles(runs: Sequence[Run], tiling: Tiling) -> Ints:
    """What the kernel reads: the number of tiles, the tiles, and then the slots that each run attends to.

    A tile is its first row in the batch, its tokens, where its run's slots start in the plan, and its first position.
    """
    lengths, depths = np.array([[len(run.ids), len(run.slots)] for run in runs]).T
    tile_counts = -(-lengths // tiling.tokens)
    run_of_tile = np.repeat(np.arange(len(runs)), tile_counts)
    tile_count = len(run_of_tile)
    offset_in_run = (np.arange(tile_count) - _starts(tile_counts)[run_of_tile]) * tiling.tokens

    first_rows = _starts(lengths)[run_of_tile] + offset_in_run
    tokens = np.minimum(tiling.tokens, lengths[run_of_tile] - offset_in_run)
    slots_starts = _starts(depths)[run_of_tile] + 1 + TILE_FIELDS * tile_count
    first_positions = (depths - lengths)[run_of_tile] + offset_in_run
    tiles = np.stack([first_rows, tokens, slots_starts, first_positions], axis=1)
    # A run's last tiles take longest, so they start first.
    return np.concatenate([[tile_count], tiles[::-1].ravel(), *(run.slots for run in runs)])


def attend_in_place(layer: Layer, tiling: Tiling, plan: Tensor, q_THD: Tensor, keys: Tensor, values: Tensor) -> None:
    """Writes over the queries. The launch depends on T alone, so one CUDA graph serves any runs and any context."""
    tokens, heads, width = q_THD.shape
    key_heads = keys.shape[1]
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
