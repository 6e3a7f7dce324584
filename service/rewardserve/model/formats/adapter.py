"""A PEFT LoRA adapter, seen as the stock model that it merges into."""

from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AutoModel, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel, TokenizersBackend

from rewardserve.errors import SetupError
from rewardserve.model.files import Folder, Report, find_tensor, left_random, read_tensors

CONFIG_FILE = "adapter_config.json"
_WEIGHTS_FILE = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_CLASSES = {"SEQ_CLS": "ForSequenceClassification", "TOKEN_CLS": "ForTokenClassification", "CAUSAL_LM": "ForCausalLM"}
_LAST_LAYERS = ("score", "classifier", "classifier.out_proj")


class Adapted(Folder):
    def __init__(self, adapter: Folder, base: Folder) -> None:
        self.source = adapter.source
        self.revision = adapter.revision
        self.path = adapter.path
        self._adapter = adapter
        self._base = base
        self._task = _options_of(adapter)["task_type"]
        self._tensors = read_tensors(self.path / _WEIGHTS_FILE)
        names = [f"{_PREFIX}{layer}.weight" for layer in _LAST_LAYERS]
        self._heads = [self._tensors[name] for name in names if name in self._tensors]
        self._labels = len(self._heads[0]) if self._heads else 1

    @property
    def has_head(self) -> bool:
        if self._task == "CAUSAL_LM":
            return bool(self.value_head_files)
        return bool(self._heads)

    @cached_property
    def settings(self) -> dict[str, Any]:
        of_backbone = {name: self._base.settings.get(name) for name in ("model_type", "auto_map")}
        return {"architectures": [self._base.config.model_type + _CLASSES[self._task]], **of_backbone}

    @cached_property
    def config(self) -> PreTrainedConfig:
        config = self._base.config
        config.num_labels = self._labels
        if self._adapter.has_tokenizer:  # Trainers set the model's pad id from it, and PEFT does not save that.
            config.get_text_config().pad_token_id = self.tokenizer.pad_token_id
        return config

    @cached_property
    def tokenizer(self) -> TokenizersBackend:
        if self._adapter.has_tokenizer:
            return self._adapter.tokenizer
        return self._base.tokenizer

    @cached_property
    def weight_files(self) -> list[Path]:
        return [self.path / _WEIGHTS_FILE, *self._base.weight_files]

    @property
    def description_files(self) -> list[Path]:
        return [*self._adapter.description_files, *self._base.description_files]

    def tensor(self, name: str) -> Tensor | None:
        tensor = find_tensor(self.value_head_files, name)
        if tensor is None:
            tensor = self._tensors.get(_PREFIX + name)
        if tensor is None:
            tensor = self._base.tensor(name)
        return tensor

    def load_weights(self, model_class: Any, **options: Any) -> tuple[PreTrainedModel, Report]:
        import peft  # Late, since it is slow to import.

        # A language model's adapter names its layers as they lie in that, whichever class is wanted.
        of_language_model = self._task == "CAUSAL_LM"
        loader = AutoModelForCausalLM if of_language_model else model_class
        model, report = self._base.load_weights(loader, **{"num_labels": self._labels} | options)
        model.config.get_text_config().pad_token_id = getattr(self.config.get_text_config(), "pad_token_id", None)
        try:
            config: Any = peft.PeftConfig.from_pretrained(str(self.path))
            config.base_model_name_or_path = None  # PEFT would warn that the base's folder has another name.
            adapted: Any = peft.get_peft_model(model, config)
            result: Any = peft.set_peft_model_state_dict(adapted, dict(self._tensors))
        except Exception as error:  # An adapter for another base fails in many ways.
            raise SetupError(f"{self.source} does not fit {self._base.source}: {error!r}") from error
        astray = [*result.unexpected_keys, *(name for name in result.missing_keys if "lora_" in name)]
        if astray:
            raise SetupError(f"{self.source} does not fit {self._base.source}, at {astray[0]}")
        missing = [name for name in left_random(report) if _PREFIX + name not in self._tensors]
        merged = adapted.merge_and_unload().eval()
        if of_language_model:
            if model_class is not AutoModel:
                raise SetupError(f"{self.source} is a language model's adapter; merge it into its base to train on")
            merged = merged.base_model
            missing = [name for name in missing if not name.startswith("lm_head.")]
        return merged, report | {"missing_keys": missing, "mismatched_keys": []}


def with_its_base(adapter: Folder, moved_to: str | None) -> Adapted:
    """An adapter that brings its own head. `moved_to` is where its base is, if not where the adapter says."""
    options = _options_of(adapter)
    try:
        base = Folder(moved_to) if moved_to else Folder(options["base_model_name_or_path"], options.get("revision"))
    except (SetupError, KeyError, TypeError) as error:
        raise SetupError(f"the base of {adapter.source} is missing; set this reward's `backbone`: {error}") from None
    adapted = Adapted(adapter, base)
    if not adapted.has_head:
        raise SetupError(f"{adapter.source} holds no head; train a classifier with its head in modules_to_save")
    return adapted


def _options_of(adapter: Folder) -> dict[str, Any]:
    options = adapter.read_json(CONFIG_FILE)
    if options.get("peft_type") != "LORA" or options.get("task_type") not in _CLASSES:
        raise SetupError(f"{adapter.source} must be a LoRA adapter of task type SEQ_CLS, TOKEN_CLS or CAUSAL_LM")
    return options
