"""A matrix product as a 1x1 convolution over images one pixel high, whose pixels are its rows.

With AVX2, oneDNN's kernels for that are faster than its kernels for products, most of all on few rows.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_ops: Any = torch.ops
_PADDING = [0, 0]
_STRIDE = [1, 1]
_DILATION = [1, 1]
_GROUPS = 1
# Each image reads all the weights, so narrower ones cost more than spare rows do.
_NARROWEST = 64
_MOST_TRIES = 32

Product = Callable[[Tensor], Tensor]


class _Images(NamedTuple):
    number: int
    width: int


class _Weights(NamedTuple):
    """All that the packed weights' layout depends on, beside the images' size."""

    shape: torch.Size
    dtype: torch.dtype
    zero: int = 0
    """The byte that stands for an input of 0."""


_USUAL = _Images(4, 48)


def float_product(weight: Tensor, bias: Tensor | None) -> Product:
    form = _Weights(weight.shape, weight.dtype)
    convolve = _ops.mkldnn._convolution_pointwise.default
    arguments = _prepack(weight, form, _USUAL), bias, _PADDING, _STRIDE, _DILATION, _GROUPS
    return _on_rows(form, lambda images: convolve(images, *arguments, "none", [], ""))


def int8_product(weight: Tensor, scales: Tensor, zero: int) -> Product:
    form = _Weights(weight.shape, weight.dtype, zero)
    convolve = _ops.onednn.qconv2d_pointwise.default
    zeros = torch.zeros(len(weight), dtype=torch.int64)
    arguments = _prepack(weight, form, _USUAL), scales, zeros, None, _STRIDE, _PADDING, _DILATION, _GROUPS
    return _on_rows(form, lambda images: convolve(images, 1.0, zero, *arguments, 1.0, 0, torch.float32, "none", [], ""))


def _on_rows(form: _Weights, convolve: Callable[[Tensor], Tensor]) -> Product:
    def product(x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        number, width = _cut(max(1, len(rows)), form)  # A mixture's expert may get no rows.
        spare = number * width - len(rows)
        padded = functional.pad(rows, (0, 0, 0, spare)) if spare else rows
        images = padded.view(number, 1, width, -1).permute(0, 3, 1, 2)
        y = convolve(images).permute(0, 2, 3, 1).flatten(0, 2)
        return y[: len(rows)].view(*x.shape[:-1], form.shape[0])

    return product


@lru_cache(2**14)
def _cut(rows: int, form: _Weights) -> _Images:
    """Images that hold the rows with the fewest to spare, and that suit the weights as they are packed.

    oneDNN chooses the weights' layout by the images' size. For any other, they would be packed again at every call.
    """
    for images in islice(_possible_cuts(rows), _MOST_TRIES):
        if _layout(form, images) == _layout(form, _USUAL):
            return images
    return _Images(1, rows)


def _possible_cuts(rows: int) -> Iterator[_Images]:
    """Without end, with ever more rows to spare."""
    most_images = max(1, rows // _NARROWEST)
    for total in count(rows):
        for number in range(1, most_images + 1):
            if total % number == 0:
                yield _Images(number, total // number)


@lru_cache(256)
def _layout(form: _Weights, images: _Images) -> bytes:
    packed = _prepack(torch.empty(form.shape, dtype=form.dtype), form, images)
    described = _ops.mkldnn._get_mkldnn_serialized_md(packed).numpy()
    # Its fields lie 8 bytes apart and fit in the first 4. The others can be padding, which holds leftovers.
    return bytes(described[np.arange(len(described)) % 8 < 4])


def _prepack(weight: Tensor, form: _Weights, images: _Images) -> Any:
    filters = weight[:, :, None, None]
    size = [images.number, weight.shape[1], 1, images.width]
    if weight.is_floating_point():
        return _ops.mkldnn._reorder_convolution_weight(filters, _PADDING, _STRIDE, _DILATION, _GROUPS, size)
    scales = torch.ones(len(weight))  # Here they only show that each row has its own.
    return _ops.onednn.qconv_prepack(filters, scales, 1.0, form.zero, _STRIDE, _PADDING, _DILATION, _GROUPS, size)
