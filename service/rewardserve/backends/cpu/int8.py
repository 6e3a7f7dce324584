"""8-bit products on the CPU, with a scale for each token and for each output channel.

Plain rounding ruins scores, since a few channels and a few tokens matter far more than the rest. So channels
are evened out against the weights (as in SmoothQuant) and mixed by a Hadamard rotation that the weights undo
(as in QuaRot), and those few tokens get 16 bits.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rewardserve.backends.backbone import Backbone
from rewardserve.backends.cpu import onednn
from rewardserve.backends.cpu.matmul import product_places, swap_products, weight_and_bias
from rewardserve.backends.packed import Forward
from rewardserve.backends.tree import fold
from rewardserve.errors import SetupError
from rewardserve.model.arrays import Ints

_ROTATION = 64
# The byte that stands for an input of 0.
_ZERO = 128
# A second byte divides one step of the first into this many.
_FINE_STEPS = 2 * (_ZERO - 1)


class PreciseRows:
    """The rows of the running batch that get 16 bits: each control token and the one after it.

    Attention leans on them, and scores are read at them. Errors in other tokens mostly average out.
    """

    def __init__(self, embeddings: nn.Module, control_ids: Sequence[int]) -> None:
        self.rows = torch.zeros(0, dtype=torch.int64)
        self._control_ids = torch.tensor(control_ids, dtype=torch.int64)
        embeddings.register_forward_pre_hook(self._find)

    def _find(self, _: nn.Module, inputs: tuple[Tensor]) -> None:
        control = torch.isin(inputs[0].flatten(), self._control_ids)
        self.rows = (control | control.roll(1)).nonzero()[:, 0]


class Int8Linear(nn.Module):
    def __init__(self, product: nn.Module, input_sizes: Tensor, precise: PreciseRows) -> None:
        super().__init__()
        weight, self._bias = weight_and_bias(product)
        self._precise = precise
        self._smoothing = (_channel_sizes(weight) / input_sizes).sqrt()
        self._width = math.gcd(_ROTATION, len(input_sizes))
        self._rotation = onednn.prepacked(_hadamard(self._width))
        rotated = self._rotate(weight / self._smoothing)
        high, high_scales = _rounded(rotated)
        self._high = onednn.int8_linear(high, high_scales, _ZERO)
        low, low_scales = _rounded(rotated - high * high_scales[:, None])
        self._low = onednn.int8_linear(low, low_scales, _ZERO)

    def forward(self, x: Tensor) -> Tensor:
        rotated = self._rotate(x * self._smoothing).flatten(0, -2)
        rows = self._precise.rows
        scales = _peaks(rotated).div_(_ZERO - 1)
        levels = rotated.mul_(scales.reciprocal()).add_(_ZERO + 0.5)  # The cast to bytes rounds down.
        rounded = levels.to(torch.uint8)
        y: Tensor
        if len(rows):
            # A second byte of inputs and of weights. Float32 weights would be four times as much to read.
            lost = levels[rows].frac_().sub_(0.5).mul_(_FINE_STEPS).add_(_ZERO + 0.5).to(torch.uint8)
            y, y_of_lost = self._high(torch.cat([rounded, lost])).split([len(rounded), len(rows)])
            correction = self._low(rounded[rows]).add_(y_of_lost, alpha=1 / _FINE_STEPS)
            y.index_add_(0, rows, correction)
        else:
            y = self._high(rounded)
        y = y.mul_(scales).view(*x.shape[:-1], -1)
        if self._bias is not None:
            y.add_(self._bias)
        return y

    def _rotate(self, x: Tensor) -> Tensor:
        return self._rotation(x.reshape(-1, self._width)).view(x.shape)


class Calibration(NamedTuple):
    sequences: Sequence[Ints]
    """Typical inputs."""
    control_ids: Sequence[int]


def check_fit(backbone: Backbone) -> None:
    with torch.no_grad():
        fits = backbone.packable and onednn.suits(backbone.body.get_input_embeddings().weight)
    if not fits:
        raise SetupError("--quantize int8 needs an x86 CPU, --dtype float32 and a model on the packed path")


def quantize(model: nn.Module, embeddings: nn.Module, forward: Forward, calibration: Calibration) -> None:
    """Swaps the model's products for 8-bit ones. `forward` runs the model, to measure their inputs."""
    sizes: dict[nn.Module, Tensor] = {}

    def watch(product: nn.Module, inputs: tuple[Tensor]) -> None:
        sizes[product] = _channel_sizes(inputs[0].flatten(0, -2))

    for parent, name in product_places(model):
        getattr(parent, name).register_forward_pre_hook(watch)
    runs, _ = fold(calibration.sequences)
    forward([run for run in runs if run.slots[-1] < forward.store.slots])
    precise = PreciseRows(embeddings, calibration.control_ids)
    swap_products(model, lambda product: Int8Linear(product, sizes.pop(product), precise))


def _hadamard(width: int) -> Tensor:
    """An orthogonal matrix whose entries all have one size. `width` is a power of two."""
    factors = [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * int(math.log2(width))
    return reduce(torch.kron, factors, torch.ones(1, 1)) / math.sqrt(width)


def _rounded(weight: Tensor) -> tuple[Tensor, Tensor]:
    """As int8, with each row's scale."""
    peaks = _peaks(weight)
    if not torch.cpu._is_vnni_supported():
        # The kernels then add two neighbours' products in 16 bits. That cannot overflow if their sum fits a byte too.
        peaks = torch.maximum(peaks, _peaks(weight.unfold(1, 2, 2).sum(-1)))
    return (weight * (127 / peaks)).round().to(torch.int8), peaks[:, 0] / 127


def _channel_sizes(rows: Tensor) -> Tensor:
    """Each row counts the same. The sizes have a floor, since a channel that is quiet here may not be elsewhere."""
    sizes = nn.functional.normalize(rows, dim=1).square().mean(0).sqrt()
    return sizes + 0.1 * sizes.mean() + 1e-12


def _peaks(rows: Tensor) -> Tensor:
    return torch.maximum(rows.amax(-1, keepdim=True), -rows.amin(-1, keepdim=True)).clamp_(min=1e-30)
