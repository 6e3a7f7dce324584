"""oneDNN's matrix products, as torch ships them. On AMD CPUs they are up to twice as fast as its default, MKL."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from rewardserve.backends.cpu.convolution import Product, float_product, int8_product

_ops: Any = torch.ops
AVAILABLE = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


def suits(tensor: Tensor) -> bool:
    """Whether oneDNN's products can take this tensor now. They have no backward pass, and ignore autocast."""
    plain = not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    return AVAILABLE and tensor.is_cpu and tensor.dtype == torch.float32 and plain


def prepacked(weight: Tensor, bias: Tensor | None = None) -> Product:
    """The product with a weight that never changes, by the faster kernel for this CPU."""
    if not AVX512:
        return float_product(weight, bias)
    return partial(linear, weight=_ops.mkldnn._reorder_linear_weight(weight, None), bias=bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `functional.linear`. The weight may be prepacked."""
    y: Tensor = _ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return y


def int8_linear(weight: Tensor, scales: Tensor, zero: int) -> Product:
    """The float32 product of an int8 weight, with a scale for each row, and uint8 inputs centred on `zero`."""
    if not AVX512:
        return int8_product(weight, scales, zero)
    packed = _ops.onednn.qlinear_prepack(weight, None)
    zeros = torch.zeros(len(weight), dtype=torch.int64)
    product = _ops.onednn.qlinear_pointwise.default
    return lambda x: product(x, 1.0, zero, packed, scales, zeros, None, 1.0, 0, torch.float32, "none", [], "")
