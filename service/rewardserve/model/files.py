"""A model's folder: finding it, and reading what transformers' loaders do not give."""

import hashlib
import json
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel, TokenizersBackend
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from rewardserve.errors import SetupError
from rewardserve.model.dequantize import ExpandingLoader, Rounded, find_quantization

# No code, so nothing that is downloaded can run.
_DESCRIPTIONS = ["*.json", "*.txt", "*.model", "*.jinja", "README.md"]
# LLaMA-Factory saves its head apart.
_VALUE_HEADS = ["value_head.safetensors", "value_head.bin"]
# The second kind is taken only where the first is not there. torch's restricted reader builds only its tensors.
_WEIGHTS = [["model*.safetensors", "adapter_model.safetensors", "head.safetensors"], ["pytorch_model*.bin"]]
_MODEL_AND_TOKENIZER = [
    "config.json",
    "adapter_config.json",
    "tokenizer*.json",
    "*tokens*.json",
    "vocab.*",
    "merges.txt",
]
_MODEL_AND_TOKENIZER += ["*.model", "chat_template.*", "additional_chat_templates/*"]
_NO_LIMIT = 2**20
_IN_HUB_CACHE = re.compile(r"models--[^/]+?--([^/]+)/snapshots/\w+/?$")

# How their classes' names end. The last is that of multimodal models, and of those with an encoder.
LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")

Report = dict[str, Any]
"""transformers' `missing_keys`, `unexpected_keys` and `mismatched_keys`."""


class Folder:
    def __init__(self, source: str, revision: str | None = None, weights: bool = True) -> None:
        """`source` is a folder, or else a Hugging Face id."""
        self.source, self.revision, self.path = source, None, Path(source).expanduser().resolve()
        if self.path.is_dir():
            return
        for patterns in _WEIGHTS if weights else [[]]:
            try:
                wanted = _DESCRIPTIONS + patterns + _VALUE_HEADS * weights
                found = snapshot_download(source, revision=revision, allow_patterns=wanted, ignore_patterns="*/*")
            except (OSError, ValueError) as error:
                reason = str(error).strip().splitlines()[0]
                raise SetupError(f"{source} is no folder, and cannot be had from Hugging Face: {reason}") from None
            self.path = Path(found)
            self.revision = revision = self.path.name
            if self._matching(patterns):
                break

    def load(self, loader: Any, **options: Any) -> Any:
        try:
            return loader.from_pretrained(self.path, trust_remote_code=False, **options)
        except Exception as error:  # Damaged files raise errors of many libraries' types.
            raise SetupError(f"cannot load {self.source}: {error}") from error

    def load_weights(self, model_class: Any, **options: Any) -> tuple[PreTrainedModel, Report]:
        safe = self.weight_files[0].suffix == ".safetensors"
        if quantized := self._quantized_weights():
            model_class = ExpandingLoader(model_class, quantized)
        model, report = self.load(model_class, use_safetensors=safe, weights_only=True, **options)
        return model, report

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        if not (file := self.path / name).exists():
            return {}
        try:
            return dict(json.loads(file.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise SetupError(f"cannot read {file}: {error}") from None

    @cached_property
    def settings(self) -> dict[str, Any]:
        """config.json as it stands, also for a model that transformers does not know."""
        if not (settings := self.read_json("config.json")):
            raise SetupError(f"{self.source} has no config.json, so it is not a transformers model")
        return settings

    @property
    def architecture(self) -> str:
        return str((self.settings.get("architectures") or ["model of no named class"])[0])

    @property
    def name(self) -> str:
        """Without its maker, and in lower case."""
        cached = _IN_HUB_CACHE.search(self.source)
        return (cached[1] if cached else Path(self.source).name).lower()

    @cached_property
    def config(self) -> PreTrainedConfig:
        _ = self.settings
        config: PreTrainedConfig = self.load(AutoConfig)
        return config

    @property
    def has_tokenizer(self) -> bool:
        return bool(self._matching(["tokenizer.json", "vocab.*", "*.model"]))

    @cached_property
    def tokenizer(self) -> TokenizersBackend:
        if not self.has_tokenizer:  # Without its files, transformers makes up a tokenizer that knows no words.
            raise SetupError(f"{self.source} has no tokenizer files; save the tokenizer beside the weights")
        own_code = "auto_map" in self.read_json("tokenizer_config.json")
        if own_code and not (self.path / "tokenizer.json").exists():
            raise SetupError(f"{self.source} has a tokenizer in its own code, which is never run; add tokenizer.json")
        if not isinstance(tokenizer := self.load(TokenizersBackend if own_code else AutoTokenizer), TokenizersBackend):
            raise SetupError(f"{self.source} needs a tokenizer that the `tokenizers` library can run")
        return tokenizer

    @property
    def tokenizer_adds_bos(self) -> bool:
        bos = self.tokenizer.bos_token_id
        return bos is not None and self.tokenizer("a")["input_ids"][0] == bos

    @cached_property
    def weight_files(self) -> list[Path]:
        if not (files := self._matching(_WEIGHTS[0][:1]) or self._matching(_WEIGHTS[1])):
            raise SetupError(f"{self.source} has no model.safetensors or pytorch_model.bin")
        return files

    @property
    def description_files(self) -> list[Path]:
        """All else that the model and its tokenizer are made from."""
        return self._matching(_MODEL_AND_TOKENIZER) + self.value_head_files

    @property
    def value_head_files(self) -> list[Path]:
        return self._matching(_VALUE_HEADS[:1]) or self._matching(_VALUE_HEADS[1:])

    @cached_property
    def fingerprint(self) -> str:
        """Of the weights alone. Checkpoints store it, so it must never change."""
        return fingerprint(self.weight_files)

    def tensor(self, name: str) -> Tensor | None:
        """A weight in the precision that it was saved in, or in float32 if it was quantized."""
        if isinstance(weight := self._quantized_weights().get(name), Rounded):
            return weight[...]
        files = self.value_head_files + self.weight_files
        return next((found[name] for file in files if (found := read_tensors(file, name))), None)

    def _quantized_weights(self) -> dict[str, Tensor | Rounded]:
        """Empty unless it is quantized."""
        modelopt = bool(self.read_json("hf_quant_config.json"))
        quantization = find_quantization(self.source, self.read_json("config.json"), modelopt)
        return quantization.weights(map(read_tensors, self.weight_files)) if quantization else {}

    def _matching(self, patterns: list[str]) -> list[Path]:
        return sorted(file for pattern in patterns for file in self.path.glob(pattern))

    @property
    def is_encoder(self) -> bool:
        return self.config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES or self.config.is_encoder_decoder

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end a language model's reply."""
        stated = self.read_json("generation_config.json").get("eos_token_id")
        ids = [self.tokenizer.eos_token_id, *(stated if isinstance(stated, list) else [stated])]
        return [each for each in ids if each is not None]

    @property
    def is_regression(self) -> bool:
        """Whether vLLM leaves its output raw by default."""
        if self.architecture == "Qwen2ForRewardModel":
            return True
        if problem_type := self.settings.get("problem_type"):
            return bool(problem_type == "regression")
        # A cross-encoder may name its own activation.
        older = self.settings.get("sbert_ce_default_activation_function")
        return str((self.settings.get("sentence_transformers") or {}).get("activation_fn", older)).endswith(".Identity")

    @property
    def max_length(self) -> int:
        config = self.config.get_text_config()
        limit: int = getattr(config, "max_position_embeddings", None) or _NO_LIMIT
        if "roberta" in config.model_type or config.model_type in ("camembert", "mpnet", "longformer"):
            limit -= config.pad_token_id + 1  # Their positions start after the pad id.
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":  # One longer input would change the scores of its whole batch.
            limit = min(limit, rope["original_max_position_embeddings"])
        return min(limit, self.tokenizer.model_max_length) if self.is_encoder else limit


def left_random(report: Report) -> set[str]:
    """The weights that the files lacked, or had in another shape."""
    return {*report["missing_keys"], *(mismatch[0] for mismatch in report["mismatched_keys"])}


def read_tensors(file: Path, only: str | None = None) -> dict[str, Tensor]:
    try:
        if file.suffix == ".bin":
            tensors = torch.load(file, "cpu", weights_only=True, mmap=is_zipfile(file))
            return {name: tensor for name, tensor in tensors.items() if only in (None, name)}
        with safe_open(file, "pt") as saved:
            return {name: saved.get_tensor(name) for name in saved.keys() if only in (None, name)}  # noqa: SIM118
    except pickle.UnpicklingError:
        raise SetupError(f"cannot load {file}: it holds more than tensors, and pickled code is never run") from None
    except (OSError, EOFError, RuntimeError, SafetensorError) as error:
        raise SetupError(f"cannot load {file}: {error}") from None


def fingerprint(files: list[Path], extra: str = "") -> str:
    with ThreadPoolExecutor() as pool:
        return hashlib.sha256("".join([extra, *pool.map(_sha256, files)]).encode()).hexdigest()[:16]


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
