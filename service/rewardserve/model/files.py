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
_SAFE_WEIGHTS = "model*.safetensors"
# Taken only where there are no safetensors. torch's restricted reader builds only their tensors.
_PICKLED_WEIGHTS = "pytorch_model*.bin"
_WEIGHTS = [[_SAFE_WEIGHTS, "adapter_model.safetensors", "head.safetensors"], [_PICKLED_WEIGHTS]]
_MODEL_AND_TOKENIZER = [
    "config.json",
    "adapter_config.json",
    "tokenizer*.json",
    "*tokens*.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "chat_template.*",
    "additional_chat_templates/*",
]
_NO_LIMIT = 2**20
_IN_HUB_CACHE = re.compile(r"models--[^/]+?--([^/]+)/snapshots/\w+/?$")

# How their classes' names end. The last is that of multimodal models, and of those with an encoder.
LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")

Report = dict[str, Any]
"""transformers' `missing_keys`, `unexpected_keys` and `mismatched_keys`."""


class Folder:
    def __init__(self, source: str, revision: str | None = None, weights: bool = True) -> None:
        """`source` is a folder, or else a Hugging Face id."""
        self.source = source
        self.revision: str | None = None
        self.path = Path(source).expanduser().resolve()
        if self.path.is_dir():
            return
        if not weights:
            self._download(revision, _DESCRIPTIONS)
            return
        for patterns in _WEIGHTS:
            self._download(revision, _DESCRIPTIONS + patterns + _VALUE_HEADS)
            if self._matching(patterns):
                break
            revision = self.revision  # The next kind of weights must come from the same commit.

    def _download(self, revision: str | None, patterns: list[str]) -> None:
        try:
            snapshot = snapshot_download(self.source, revision=revision, allow_patterns=patterns, ignore_patterns="*/*")
        except (OSError, ValueError) as error:
            reason = str(error).strip().splitlines()[0]
            raise SetupError(f"{self.source} is no folder, and cannot be had from Hugging Face: {reason}") from None
        self.path = Path(snapshot)
        self.revision = self.path.name

    def load(self, loader: Any, **options: Any) -> Any:
        try:
            return loader.from_pretrained(self.path, trust_remote_code=False, **options)
        except Exception as error:  # Damaged files raise errors of many libraries' types.
            raise SetupError(f"cannot load {self.source}: {error}") from error

    def load_weights(self, model_class: Any, **options: Any) -> tuple[PreTrainedModel, Report]:
        safe = self.weight_files[0].suffix == ".safetensors"
        quantized = self._quantized_weights()
        if quantized:
            model_class = ExpandingLoader(model_class, quantized)
        model, report = self.load(model_class, use_safetensors=safe, weights_only=True, **options)
        return model, report

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        file = self.path / name
        if not file.exists():
            return {}
        try:
            return dict(json.loads(file.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise SetupError(f"cannot read {file}: {error}") from None

    @cached_property
    def settings(self) -> dict[str, Any]:
        """config.json as it stands, also for a model that transformers does not know."""
        settings = self.read_json("config.json")
        if not settings:
            raise SetupError(f"{self.source} has no config.json, so it is not a transformers model")
        return settings

    @property
    def architecture(self) -> str:
        names = self.settings.get("architectures") or ["model of no named class"]
        return str(names[0])

    @property
    def name(self) -> str:
        """Without its maker, and in lower case."""
        cached = _IN_HUB_CACHE.search(self.source)
        if cached:
            return cached[1].lower()
        return Path(self.source).name.lower()

    @cached_property
    def config(self) -> PreTrainedConfig:
        _ = self.settings  # Raises a plainer error than transformers' if there is no config.json.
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
        loader = TokenizersBackend if own_code else AutoTokenizer
        tokenizer = self.load(loader)
        if not isinstance(tokenizer, TokenizersBackend):
            raise SetupError(f"{self.source} needs a tokenizer that the `tokenizers` library can run")
        return tokenizer

    @property
    def tokenizer_adds_bos(self) -> bool:
        bos = self.tokenizer.bos_token_id
        return bos is not None and self.tokenizer("a")["input_ids"][0] == bos

    @cached_property
    def weight_files(self) -> list[Path]:
        files = self._matching([_SAFE_WEIGHTS]) or self._matching([_PICKLED_WEIGHTS])
        if not files:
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
        weight = self._quantized_weights().get(name)
        if isinstance(weight, Rounded):
            return weight[...]
        return find_tensor(self.value_head_files + self.weight_files, name)

    def _quantized_weights(self) -> dict[str, Tensor | Rounded]:
        """Empty unless it is quantized."""
        modelopt = bool(self.read_json("hf_quant_config.json"))
        quantization = find_quantization(self.source, self.read_json("config.json"), modelopt)
        if not quantization:
            return {}
        return quantization.weights(map(read_tensors, self.weight_files))

    def _matching(self, patterns: list[str]) -> list[Path]:
        return sorted(file for pattern in patterns for file in self.path.glob(pattern))

    @property
    def is_encoder(self) -> bool:
        return self.config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES or self.config.is_encoder_decoder

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end a language model's reply."""
        stated = self.read_json("generation_config.json").get("eos_token_id")
        if not isinstance(stated, list):
            stated = [stated]
        ids = [self.tokenizer.eos_token_id, *stated]
        return [token_id for token_id in ids if token_id is not None]

    @property
    def is_regression(self) -> bool:
        """Whether vLLM leaves its output raw by default."""
        if self.architecture == "Qwen2ForRewardModel":
            return True
        problem_type = self.settings.get("problem_type")
        if problem_type:
            return bool(problem_type == "regression")
        # A cross-encoder may name its own activation.
        older = self.settings.get("sbert_ce_default_activation_function")
        newer = self.settings.get("sentence_transformers") or {}
        activation = newer.get("activation_fn", older)
        return str(activation).endswith(".Identity")

    @property
    def max_length(self) -> int:
        config = self.config.get_text_config()
        limit: int = getattr(config, "max_position_embeddings", None) or _NO_LIMIT
        if "roberta" in config.model_type or config.model_type in ("camembert", "mpnet", "longformer"):
            limit -= config.pad_token_id + 1  # Their positions start after the pad id.
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":  # One longer input would change the scores of its whole batch.
            limit = min(limit, rope["original_max_position_embeddings"])
        if self.is_encoder:
            limit = min(limit, self.tokenizer.model_max_length)
        return limit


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


def find_tensor(files: list[Path], name: str) -> Tensor | None:
    """From the first of the files that has it."""
    for file in files:
        tensors = read_tensors(file, name)
        if tensors:
            return tensors[name]
    return None


def fingerprint(files: list[Path], extra: str = "") -> str:
    with ThreadPoolExecutor() as pool:
        digests = "".join(pool.map(_sha256, files))
        return hashlib.sha256((extra + digests).encode()).hexdigest()[:16]


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
