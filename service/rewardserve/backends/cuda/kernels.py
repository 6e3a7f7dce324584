"""The fused layer on a GPU: cuBLAS for the products, and one Triton kernel between each two.

No kernel here depends on the number of tokens, so each is compiled once, and rounds a token alike in every batch.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from rewardserve.backends.attention import Layer
from rewardserve.backends.cuda.attention import Tiling, attend_in_place, tanh
from rewardserve.backends.fused import Norm, Rotary
from rewardserve.backends.store import Store

TOKEN_STEP = 64
"""A batch's tokens are padded to a multiple of this. cuBLAS would also take another kernel for one token."""
_BLOCK = 2048


class TritonKernels:
    def __init__(self, inputs: Tensor, tokens: int, store: Store, tiling: Tiling) -> None:
        """`inputs` holds the tokens' ids, their positions, their slots, and then the plan of attention's tiles."""
        self.ids, self._positions, self._slots = inputs[: 3 * tokens].view(3, tokens)
        self._plan = inputs[3 * tokens :]
        self._store = store
        self._tiling = tiling
        self.dtype = store.dtype

    def product(self, linear: Any, x: Tensor) -> Tensor:
        # The weight is cast only for an input that overflowed. A bias would have cuBLAS choose among other kernels.
        y = functional.linear(x, linear.weight.to(x.dtype))
        if linear.bias is not None:
            y.add_(linear.bias)
        return y

    def add_norm(
        self,
        residual_TE: Tensor,
        update_TE: Tensor | None,
        update_norm: Norm | None,
        norm: Norm | None,
        dtype: torch.dtype,
    ) -> Tensor:
        normed = torch.empty_like(residual_TE, dtype=dtype)
        _launch_add_norm(residual_TE, update_TE, update_norm, norm, normed)
        return normed

    def norm_in_place(self, x: Tensor, norm: Norm) -> None:
        _launch_add_norm(x, None, None, norm, x)

    def attend(self, layer: Layer, rotary: Rotary, qkv: Tensor) -> Tensor:
        tokens = len(qkv)
        width = rotary.turns.shape[1]
        keys, values = self._store.layers[layer.number]
        q_THD = qkv.new_empty(tokens, rotary.heads, width)
        head_room = triton.next_power_of_2(rotary.key_heads)
        half_room = triton.next_power_of_2(width // 2)
        rows = _rows_of(2 * head_room * half_room)
        gains, epsilon = rotary.norm or (None, 0.0)
        parts = rotary.heads // rotary.key_heads + 2  # The queries' parts, the keys and the values.
        _turn_and_store[tokens // rows, parts](
            qkv,
            q_THD,
            keys,
            values,
            gains,
            rotary.turns,
            rotary.query_gains,
            self._positions,
            self._slots,
            epsilon,
            H=rotary.heads,
            G=rotary.key_heads,
            D=width,
            G_ROOM=head_room,
            HALF_ROOM=half_room,
            ROWS=rows,
        )
        attend_in_place(layer, self._tiling, self._plan, q_THD, keys, values)
        return q_THD.flatten(1)

    def gate(self, gate_up: Tensor, activation: str) -> Tensor:
        tokens = len(gate_up)
        width = gate_up.shape[1] // 2
        gated = gate_up.new_empty(tokens, width)
        columns = min(triton.next_power_of_2(width), 512)
        rows = _rows_of(columns)
        _gate[tokens // rows, triton.cdiv(width, columns)](
            gate_up, gated, WIDTH=width, COLUMNS=columns, ROWS=rows, GELU=activation == "gelu_tanh"
        )
        return gated


def _launch_add_norm(
    x: Tensor, update: Tensor | None, update_norm: Norm | None, norm: Norm | None, out: Tensor
) -> None:
    """The tensors' rows all lie equally far apart, and a model's norms all have one epsilon."""
    tokens, width = x.shape
    room = triton.next_power_of_2(width)
    rows = _rows_of(room)
    either = norm or update_norm
    epsilon = either.epsilon if either else 0.0
    _add_norm[(tokens // rows,)](
        x,
        update,
        _gain_of(update_norm),
        _gain_of(norm),
        out,
        epsilon,
        E=width,
        E_ROOM=room,
        STRIDE=x.stride(0),
        ROWS=rows,
        num_warps=4 if room <= _BLOCK else 8,
    )


def _gain_of(norm: Norm | None) -> Tensor | None:
    return norm.gain if norm else None


def _rows_of(width: int) -> int:
    """How many tokens one program takes."""
    return max(1, min(TOKEN_STEP, _BLOCK // width))


@triton.jit
def _normed(x: tl.tensor, gain: tl.tensor, epsilon: tl.tensor, E: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1) / E + epsilon)[:, None] * gain


@triton.jit
def _add_norm(
    Residual: tl.tensor,
    Update: tl.tensor,
    UpdateGain: tl.tensor,
    Gain: tl.tensor,
    Out: tl.tensor,
    epsilon: tl.tensor,
    E: tl.constexpr,
    E_ROOM: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    token, channel = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, E_ROOM)[None, :]
    place, real = token[:, None] * STRIDE + channel, channel < E
    x = tl.load(Residual + place, real, 0.0).to(tl.float32)
    if Update is not None:
        update = tl.load(Update + place, real, 0.0).to(tl.float32)
        if UpdateGain is not None:
            update = _normed(update, tl.load(UpdateGain + channel, real, 0.0), epsilon, E)
        x += update
        tl.store(Residual + place, x, real)
    if Gain is not None:
        x = _normed(x, tl.load(Gain + channel, real, 0.0), epsilon, E)
    tl.store(Out + place, x.to(Out.dtype.element_ty), real)


@triton.jit
def _gate(
    GateUp: tl.tensor,
    Out: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    GELU: tl.constexpr,
) -> None:
    token = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    channel = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    source, real = GateUp + token * 2 * WIDTH + channel, channel < WIDTH
    gate, up = tl.load(source, real, 0.0).to(tl.float32), tl.load(source + WIDTH, real, 0.0).to(tl.float32)
    if GELU:
        share = 0.5 + 0.5 * tanh(0.7978845608028654 * (gate + 0.044715 * gate * gate * gate))
    else:
        share = tl.sigmoid(gate)
    tl.store(Out + token * WIDTH + channel, (gate * share * up).to(Out.dtype.element_ty), real)


@triton.jit
def _store_narrowed(pointers: tl.tensor, x: tl.tensor, real: tl.tensor) -> None:
    """An overflow becomes a NaN, since a softmax or a cap would make a finite weight of an infinite key."""
    if pointers.dtype.element_ty == tl.float16:
        x = tl.where(tl.abs(x) <= 65504.0, x, float("nan"))
    tl.store(pointers, x.to(pointers.dtype.element_ty), real)


@triton.jit
def _turn_and_store(
    QKV: tl.tensor,
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Gains: tl.tensor,
    Turns: tl.tensor,
    QueryGains: tl.tensor,
    Positions: tl.tensor,
    Slots: tl.tensor,
    epsilon: tl.tensor,
    H: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    G_ROOM: tl.constexpr,
    HALF_ROOM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    # A part is G heads. The queries' parts come first, then the keys, then the values.
    KEY_PART: tl.constexpr = H // G
    part, row = tl.program_id(1), tl.arange(0, ROWS * G_ROOM)[:, None]
    token, head = tl.program_id(0).to(tl.int64) * ROWS + row // G_ROOM, row % G_ROOM
    channel = tl.arange(0, HALF_ROOM)[None, :]
    in_half = channel < D // 2
    place, real = head * D + channel, (head < G) & in_half
    source = QKV + (token * (H + 2 * G) + part * G) * D + place
    a, b = tl.load(source, real, 0.0).to(tl.float32), tl.load(source + D // 2, real, 0.0).to(tl.float32)
    if part <= KEY_PART:
        if Gains is not None:
            size = tl.rsqrt(tl.sum(a * a + b * b, 1) / D + epsilon)[:, None]
            gains = Gains + (part // KEY_PART) * D + channel
            a, b = a * size * tl.load(gains, in_half, 0.0), b * size * tl.load(gains + D // 2, in_half, 0.0)
        turns = Turns + tl.load(Positions + token).to(tl.int64) * D + channel
        cos, sin = tl.load(turns, in_half, 0.0), tl.load(turns + D // 2, in_half, 0.0)
        a, b = a * cos - b * sin, b * cos + a * sin
    if part < KEY_PART:
        if QueryGains is not None:
            gain = tl.load(QueryGains + tl.load(Positions + token))
            a, b = a * gain, b * gain
        base, start = Q, (token * H + part * G) * D
    else:
        start = tl.load(Slots + token).to(tl.int64) * G * D
        if part == KEY_PART:
            base = K
        else:
            base = V
    _store_narrowed(base + start + place, a, real)
    _store_narrowed(base + start + place + D // 2, b, real)
