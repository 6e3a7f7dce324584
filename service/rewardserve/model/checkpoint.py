"""A checkpoint of any format, once it has been understood, and the loading of its weights."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    AutoModel,
    PreTrainedModel,
)
from transformers.utils import logging as transformers_logging

from rewardserve.errors import SetupError
from rewardserve.model.calibration import Calibration
from rewardserve.model.classifiers import classifier_for, head_modules, linear_head
from rewardserve.model.files import Folder, Report, fingerprint, left_random
from rewardserve.model.heads import linear
from rewardserve.model.spec import Spec

# Older versions of transformers saved these buffers, which the config determines.
_DERIVED = re.compile(r"\.(inv_freq|position_ids|token_type_ids|masked_bias|causal_mask|attn\.bias|attention\.bias)$")


@dataclass(frozen=True)
class Checkpoint:
    spec: Spec
    folder: Folder
    """Holds the backbone and the tokenizer."""
    head: Callable[[PreTrainedModel], nn.Module] | None = None
    """Makes the head for the bare backbone. Without it, the folder is a stock classifier."""
    head_file: Path | None = None
    """Where the head's weights are, if not in the folder."""
    family: str = "stock"
    moments: tuple[float, float] | None = None
    """The mean and the standard deviation of its scores, if it records them."""
    held_out: float | None = None
    """The share of prompts that rewardtrain kept from it, if its model card says."""
    calibration: Calibration | None = None

    @property
    def own_folder(self) -> Path:
        """The one that the user named, where a head alone lies apart from its backbone."""
        if self.head_file:
            return self.head_file.parent
        return self.folder.path

    @property
    def weights_fingerprint(self) -> str:
        """Calibrations store it, so it must never change."""
        heads = [self.head_file] if self.head_file else self.folder.value_head_files
        return fingerprint(heads, self.folder.fingerprint)

    @property
    def model_class(self) -> Any:
        if self.head:
            return AutoModel
        return classifier_class(self.spec, self.folder)

    @property
    def fingerprint(self) -> str:
        return fingerprint(self._other_files, self.folder.fingerprint)

    @property
    def _other_files(self) -> list[Path]:
        if self.head_file:
            return [*self.folder.description_files, self.head_file]
        return self.folder.description_files

    @property
    def stamps(self) -> list[tuple[int, int, int]]:
        """Changes when one of its files is written or replaced."""
        files = [*self.folder.weight_files, *self._other_files]
        return [(status.st_ino, status.st_size, status.st_mtime_ns) for status in map(Path.stat, files)]

    def load_head(self, model: PreTrainedModel) -> nn.Module:
        """The float32 head for the features of `Backbone(model)`."""
        head: nn.Module
        if not self.head:
            layer = linear_head(model)
            outputs = model.config.num_labels
            # A copy, since the hooks of a spread model tie its own to a device.
            head = linear(layer.weight, layer.bias) if layer else nn.Identity()
        else:
            head = self.head(model).float().requires_grad_(False)
            try:
                outputs = head(torch.zeros(1, model.config.get_text_config().hidden_size)).shape[1]
            except RuntimeError as error:
                raise SetupError(f"the head of {self.folder.source} does not fit its backbone: {error}") from None
        if self.spec.kind == "prm" and (outputs, self.spec.classes) == (1, ("wrong", "correct")):
            # One logit is a pair of classes in which the first stays at 0.
            head = nn.Sequential(head, nn.ZeroPad1d((1, 0)))
            outputs = 2
        needed = len(self.spec.classes) or self.spec.outputs
        if outputs != needed:
            raise SetupError(f"{self.folder.source} has {outputs} labels, and this {self.spec.kind} needs {needed}")
        if self.spec.kind == "bt" and self.spec.classes:  # Their difference is the log-odds of the good one.
            signs = torch.tensor([[1 if name == "correct" else -1 for name in self.spec.classes]])
            head = nn.Sequential(head, linear(signs).requires_grad_(False))
        return unmapped(head.to(model.device))


def classifier_class(spec: Spec, folder: Folder) -> Any:
    return classifier_for(folder.config, spec.kind != "bt", folder.is_encoder)


def load_model(
    folder: Folder,
    model_class: Any,
    device: torch.device,
    dtype: torch.dtype,
    new_head: bool = False,
    **config: Any,
) -> PreTrainedModel:
    """A stock model with its head in float32. No weight is left random, but for a `new_head`."""
    if getattr(folder.config.get_text_config(), "attn_logit_softcapping", None):
        config["attn_implementation"] = "eager"  # The default, SDPA, silently leaves the cap out.
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()  # Its warnings about weights are errors here.
    try:
        model, report = folder.load_weights(
            model_class, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True, **config
        )
    finally:
        transformers_logging.set_verbosity(verbosity)
    heads = head_modules(model)
    _check_report(folder, model, report, list(heads), new_head, is_bare=model_class is AutoModel)
    if dtype != torch.float32:
        for name, module in heads.items():
            _keep_float32(module, name, folder)
    if "device_map" not in config:
        model = model.to(device)
    return model


def _check_report(
    folder: Folder, model: PreTrainedModel, report: Report, heads: list[str], new_head: bool, is_bare: bool
) -> None:
    """Refuses a model for which loading left weights random, or left the files' weights unused."""
    in_head = tuple(f"{name}." for name in heads)
    may_be_random: tuple[str, ...] = ()
    if new_head:
        may_be_random = in_head
    elif is_bare:
        may_be_random = ("pooler.",)  # A bare encoder has a pooler that nothing reads.
    random = sorted(name for name in left_random(report) if not name.startswith(may_be_random))
    if random:
        raise SetupError(f"{folder.source} lacks weights of the right name and shape for {', '.join(random[:5])}")

    ignored = sorted(name for name in report["unexpected_keys"] if name.startswith(in_head))
    if ignored and not new_head:
        raise SetupError(f"{folder.source} has head weights that its architecture ignores: {', '.join(ignored)}")

    unused = _unused_in_backbone(model, report, excused=in_head)
    if unused:
        raise SetupError(
            f"{folder.source} has weights that loading leaves unused, such as {unused[0]}, so its scores would be "
            "wrong; if it is quantized, save it in a form that transformers reads"
        )


def _unused_in_backbone(model: PreTrainedModel, report: Report, excused: tuple[str, ...]) -> list[str]:
    """Those under one of the backbone's own modules. Other heads, a vision tower and the like lie beside them."""
    prefix = f"{model.base_model_prefix}."
    modules = {name for name, _ in model.base_model.named_children()}
    unused = []
    for name in report["unexpected_keys"]:
        module, _, _ = name.removeprefix(prefix).partition(".")
        if module in modules and not name.startswith(excused) and not _DERIVED.search(name):
            unused.append(name)
    return sorted(unused)


def unmapped[M: nn.Module](module: M) -> M:
    """transformers leaves weights mapped to their files, which a new training run may write over."""
    for weight in (*module.parameters(), *module.buffers()):
        if weight.is_cpu:
            weight.data = weight.data.clone()
    return module


def _keep_float32(module: nn.Module, prefix: str, folder: Folder) -> None:
    """Half precision makes ties of close scores. Loading has rounded the weights, so they are read again."""
    module.float()
    for name, parameter in module.named_parameters(prefix):
        saved = folder.tensor(name)
        if saved is not None:
            parameter.data.copy_(saved)
    module.register_forward_pre_hook(lambda _, inputs: (inputs[0].float(), *inputs[1:]))
