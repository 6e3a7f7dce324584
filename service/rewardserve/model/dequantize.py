"""Checkpoints whose weights were saved in few bits. They are expanded as they are read, into a stock model.

transformers' quantizers get only the methods that are not known here. Their layers round activations, so that the
last bit of a sum can move a score, and which layers they choose depends on the device. Nor can they give a head that
lies beside the model.
"""

import logging
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig
from transformers.quantizers.auto import AutoHfQuantizer

from rewardserve.errors import SetupError

log = logging.getLogger(__name__)

_METHODS = ("fp8", "compressed-tensors", "mxfp4")
_FORMATS = ("dense", "float-quantized", "int-quantized", "naive-quantized", "pack-quantized")
_PACKED_BITS = (4, 8)
_FOR_ACTIVATIONS = re.compile(r"(\.(input|output|q|k|v)_(scale|zero_point)|[._]activation_scale)$")
# What a weight's name ends in when it holds the rounded numbers, and when it holds their scales.
_NAMINGS = [("", "_scale_inv"), ("", "_scale"), ("_packed", "_scale"), ("_blocks", "_scales")]
_FP4_SIZES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
_EXPONENT_BIAS = 127


@dataclass(frozen=True)
class Rounded:
    """A weight as it was saved. Like a slice of a file, it is read by indexing, so a model need not fit twice."""

    values: Tensor
    scales: Tensor
    zeros: Tensor | None
    blocks: list[list[int]]
    """The shapes that the config states for the blocks that share a scale."""
    columns: int | None = None
    """Only of a weight that is packed into 32-bit words."""

    def __getitem__(self, index: Any) -> Tensor:
        """In float32."""
        scales = self.scales.float()
        if self.scales.dtype == torch.uint8:  # A scale of one byte is the exponent of a power of two.
            scales = (scales - _EXPONENT_BIAS).exp2()
        if self.values.dtype == torch.uint8:
            return _from_mxfp4(self.values, scales)[index]
        values = self.values
        zeros = self.zeros
        if self.columns:
            bits = 8 if 4 * values.shape[-1] >= self.columns else 4
            values = _unpacked(values, bits, self.columns)
            if zeros is not None and zeros.dtype == torch.int32:
                zeros = _unpacked(zeros.mT, bits, values.shape[-2]).mT
        weight = values.float()
        if zeros is not None:
            weight -= self._for_each_value(zeros.float(), weight.shape)
        return weight.mul_(self._for_each_value(scales, weight.shape))[index]

    def _for_each_value(self, grid: Tensor, shape: torch.Size) -> Tensor:
        """Repeats the number of each block, row, group or whole matrix."""
        missing_axes = [1] * (len(shape) - grid.ndim)
        grid = grid.reshape(*grid.shape, *missing_axes)
        rows, columns = shape[-2:]
        down, across = grid.shape[-2:]
        blocks = list(self.blocks)  # A stated block may reach over the matrix's edge.
        if rows % down == columns % across == 0:
            blocks.append([rows // down, columns // across])
        for height, width in blocks:
            if (math.ceil(rows / height), math.ceil(columns / width)) == (down, across):
                return grid.repeat_interleave(height, -2).repeat_interleave(width, -1)[..., :rows, :columns]
        raise SetupError(f"{down} by {across} scales do not fit a quantized weight of {rows} by {columns}")


def _unpacked(words: Tensor, bits: int, length: int) -> Tensor:
    """Each word holds several numbers, from its low bits up, each raised by half of their range."""
    numbers = words[..., None].view(torch.uint8).flatten(-2)
    if bits == 4:
        numbers = _half_bytes(numbers)
    return numbers[..., :length].float() - 2.0 ** (bits - 1)


def _from_mxfp4(groups: Tensor, scales: Tensor) -> Tensor:
    """gpt-oss's experts, which are saved as [experts, outputs, groups, 16 bytes] and used transposed."""
    numbers = torch.tensor(_FP4_SIZES + [-size for size in _FP4_SIZES])
    experts = torch.empty(len(groups), 2 * groups[0, 0].numel(), groups.shape[1])
    for expert, packed, scale in zip(experts, groups, scales, strict=True):  # Indices for all would take gigabytes.
        expert.copy_((numbers[_half_bytes(packed).int()] * scale[..., None]).flatten(1).T)
    return experts


def _half_bytes(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


class Quantization:
    """A config's `quantization_config`, if it is one that can be expanded."""

    def __init__(self, source: str, stated: dict[str, Any]) -> None:
        self._source = source
        method = stated.get("quant_method", "an unnamed method")
        if method not in _METHODS:
            raise self._refusal(f"is quantized with {method}")
        if stated.get("transform_config"):
            raise self._refusal("is quantized with transforms, which change what its layers compute")
        sparse_format = (stated.get("sparsity_config") or {}).get("format", "dense")
        if sparse_format != "dense":
            raise self._refusal(f"is saved as {sparse_format}")
        blocks = [stated.get("weight_block_size")]
        self._asymmetric = False
        for group in (stated.get("config_groups") or {}).values():
            weights = group.get("weights") or {}
            form = group.get("format") or stated.get("format", "dense")
            if form not in _FORMATS:
                raise self._refusal(f"is saved as {form}")
            if form == "pack-quantized" and weights.get("num_bits") not in _PACKED_BITS:
                raise self._refusal(f"packs its weights in {weights.get('num_bits')} bits")
            blocks.append(weights.get("block_structure"))
            if not weights.get("symmetric", True):
                self._asymmetric = True
        self._blocks = [block for block in blocks if block]

    def weights(self, files: Iterable[dict[str, Tensor]]) -> dict[str, Tensor | Rounded]:
        """The files' tensors, under the names that they had before they were quantized."""
        saved: dict[str, Tensor] = {}
        for tensors in files:
            twice = saved.keys() & tensors.keys()
            if twice:
                raise SetupError(f"{self._source} has {min(twice)} in two files; remove those of an earlier save")
            saved |= {name: tensor for name, tensor in tensors.items() if not _FOR_ACTIVATIONS.search(name)}
        rounded = {}
        for values_ending, scales_ending in _NAMINGS:
            scaled = [key.removesuffix(scales_ending) for key in saved if key.endswith(scales_ending)]
            for name in scaled:
                if name + values_ending in saved:
                    rounded[name] = self._take(saved, name, values_ending, scales_ending)
        # A head is read by its name alone, so nothing later would notice what it has lost.
        for name, tensor in saved.items():
            if name.endswith(".weight") and tensor.element_size() == 1:
                raise self._refusal(f"has no scales for {name}")
            if re.sub(r"\.weight_\w+$", ".weight", name) in rounded:
                raise self._refusal(f"is quantized with {name}")
        if self._asymmetric and rounded and all(weight.zeros is None for weight in rounded.values()):
            raise self._refusal("is quantized with zero points that it did not save")
        return {**saved, **rounded}

    def _take(self, saved: dict[str, Tensor], name: str, values_ending: str, scales_ending: str) -> Rounded:
        """Removes a weight's parts from `saved`."""
        values = saved.pop(name + values_ending)
        scales = saved.pop(name + scales_ending)
        zeros = saved.pop(f"{name}_zero_point", None)
        shape = saved.pop(f"{name}_shape", None)
        if values.dtype == torch.int32 and shape is not None:
            return Rounded(values, scales, zeros, self._blocks, columns=int(shape[-1]))
        if values.element_size() > 1:
            raise self._refusal(f"has scales for {name}, which was saved before it was rounded")
        return Rounded(values, scales, zeros, self._blocks)

    def _refusal(self, reason: str) -> SetupError:
        return SetupError(
            f"{self._source} {reason}, and that cannot be read; use the checkpoint that it was made from, or one in "
            "FP8, gpt-oss's MXFP4, or compressed-tensors' integers of 4 or 8 bits"
        )


def find_quantization(source: str, settings: dict[str, Any], modelopt: bool) -> Quantization | None:
    """`modelopt` says that NVIDIA's tool has left its own file. Then the config may not mention quantization."""
    stated = settings.get("quantization_config") or (settings.get("text_config") or {}).get("quantization_config")
    if not stated and not modelopt:
        return None
    try:
        if stated and stated.get("quant_method") not in _METHODS and AutoHfQuantizer.supports_quant_method(stated):
            return None  # It loads that with the method's own package, or names the package.
        return Quantization(source, stated or {"quant_method": "modelopt"})
    except (AttributeError, TypeError, ValueError) as error:
        raise SetupError(f"cannot read the quantization_config of {source}: {error}") from None


@dataclass(frozen=True)
class ExpandingLoader:
    """Stands in for an `AutoModel` class. Its model has no trace of quantization, and so neither has a saved copy."""

    model_class: Any
    weights: dict[str, Tensor | Rounded]

    def from_pretrained(self, path: Path, trust_remote_code: bool, **options: Any) -> tuple[Any, Any]:
        log.info("%s: expanding its quantized weights; activations are not rounded", path)
        config, others = AutoConfig.from_pretrained(
            path, trust_remote_code=trust_remote_code, return_unused_kwargs=True, **options
        )
        for part in (config, config.get_text_config()):
            vars(part).pop("quantization_config", None)
        with torch.device("meta"):  # Only the architecture's own class takes weights in place of a folder.
            empty = self.model_class.from_config(config, trust_remote_code=trust_remote_code)
        others["dtype"] = options.get("dtype")
        model, report = type(empty).from_pretrained(None, config=empty.config, state_dict=self.weights, **others)
        model.name_or_path = str(path)  # PEFT warns if this is not its adapter's base.
        return model, report
