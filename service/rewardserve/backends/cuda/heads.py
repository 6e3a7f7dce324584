"""Heads whose sums run in one order for every batch. cuBLAS chooses its float32 kernels by the number of rows."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_ROWS = 32
_STEP = 64


def in_fixed_order(heads: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    def run(features: Tensor) -> Tensor:
        with _OurProducts():
            return heads(features)

    return run


class _OurProducts(TorchFunctionMode):
    """A head is any module, so its products are caught where it calls them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear:
            func = _linear
        return func(*args, **(kwargs or {}))


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs, inputs = weight.shape
    y = x.new_empty(len(x), outputs)
    columns = 16 if outputs <= 16 else 64
    grid = (triton.cdiv(len(x), _ROWS), triton.cdiv(outputs, columns))
    with torch.cuda.device_of(x):  # Triton launches on the current device.
        _product[grid](
            x.contiguous(), weight.contiguous(), y, len(x), inputs, outputs, ROWS=_ROWS, COLUMNS=columns, STEP=_STEP
        )
    if bias is not None:
        y.add_(bias)
    return y


@triton.jit(do_not_specialize=["tokens"])
def _product(
    X: tl.tensor,
    Weight: tl.tensor,
    Y: tl.tensor,
    tokens: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    token = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    output, step = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :], tl.arange(0, STEP)
    y = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, INPUTS, STEP):
        across, down = (start + step)[None, :], (start + step)[:, None]
        x = tl.load(X + token * INPUTS + across, (token < tokens) & (across < INPUTS), 0.0)
        weight = tl.load(Weight + output * INPUTS + down, (output < OUTPUTS) & (down < INPUTS), 0.0)
        y = tl.dot(x, weight, y, input_precision="ieee")
    tl.store(Y + token * OUTPUTS + output, y, (token < tokens) & (output < OUTPUTS))
