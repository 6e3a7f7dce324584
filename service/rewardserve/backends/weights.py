"""A checkpoint's model on its device, in each of the types that are worth trying."""

import gc
import logging
import os
from typing import Any

import torch
from transformers import PreTrainedModel

from rewardserve.backends.architectures import abilities_of
from rewardserve.backends.backbone import Backbone
from rewardserve.backends.check import ParityCheck
from rewardserve.backends.fused import WIDE
from rewardserve.config import EngineOptions
from rewardserve.model.checkpoint import load_model
from rewardserve.model.device import choose_dtype, has_fast_kernels
from rewardserve.model.files import Folder

log = logging.getLogger(__name__)


class Weights:
    """Tuning changes a model for good, so it is loaded again for each further backend that is tried."""

    def __init__(self, folder: Folder, model_class: Any, device: torch.device, options: EngineOptions) -> None:
        self.folder = folder
        self._model_class = model_class
        self._device = device
        self._spread = options.device == "spread"
        self.stock_dtype = choose_dtype(options.dtype, device)
        self.on_triton = has_fast_kernels(device) or os.environ.get("TRITON_INTERPRET") == "1"
        fits = abilities_of(folder.config.get_text_config().model_type).fits_fused_layer
        self.fused_dtypes: list[torch.dtype] = []
        first_dtype = self.stock_dtype
        if fits and (self.on_triton or device.type == "cpu"):
            if self.stock_dtype == torch.float32 or options.dtype == "bfloat16":
                self.fused_dtypes = [self.stock_dtype]
            else:
                # float16 has three more bits. Only the fused layer notices when it overflows.
                self.fused_dtypes = [torch.float16, WIDE]
                self.stock_dtype = WIDE
            first_dtype = self.fused_dtypes[0]
        self.model: PreTrainedModel | None = None
        """Kept for its head, and only until the first backend is tried."""
        self._load(first_dtype)
        if self.fused_dtypes and not self.backbone.packable:
            self.fused_dtypes = []
            if self.backbone.dtype != self.stock_dtype:
                self._load_again(self.stock_dtype)

    def take(self, dtype: torch.dtype) -> tuple[Backbone, ParityCheck]:
        """An untouched backbone, and the check that its faster forms must pass."""
        if self.model is None:
            self._load_again(dtype)
        self.model = None
        return self.backbone, ParityCheck(self.backbone, self.folder.tokenizer, self.folder.max_length)

    def _load_again(self, dtype: torch.dtype) -> None:
        log.warning("%s: loading it again, for the next path down", self.folder.source)
        self.model = None
        vars(self).pop("backbone", None)
        gc.collect()  # A model holds cycles, and two copies may not fit.
        torch.cuda.empty_cache()
        self._load(dtype)

    def _load(self, dtype: torch.dtype) -> None:
        placement: dict[str, Any] = {}
        if self._spread:
            placement["device_map"] = "auto"
        self.model = load_model(self.folder, self._model_class, self._device, dtype, **placement)
        self.backbone: Backbone = Backbone(self.model)
        if self.backbone.offloaded:
            log.warning("%s does not fit on the devices, so it runs slowly and has no cache", self.folder.source)
        try:
            if self.backbone.packable:
                _ = self.backbone.survey
        except Exception as error:  # Another version of transformers may have other layers.
            log.warning("the packed path failed its check, and is not used: %s", error)
            self.backbone.packable = False
