"""Random scorers in the shapes of real reward models, and English text for them, from what Python ships with."""

from functools import cache
from itertools import count
from pydoc_data.topics import topics
from typing import Any
from uuid import uuid4

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    PreTrainedTokenizerFast,
)

from benchmarks.models import ROOT, TINY

_QWEN3_SMALL = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16}
_LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
_COMMON = {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 16384, "pad_token_id": 0}
SHAPES = {"small": ("qwen3", _QWEN3_SMALL), "steps": ("qwen3", _QWEN3_SMALL), "large": ("llama", _LLAMA_8B)}
_CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"


@cache
def _corpus() -> str:
    return " ".join(" ".join(topics.values()).split())


@cache
def _tokenizer() -> Tokenizer:
    """Byte-level BPE, as those models have, so that tokenising costs what it does for them."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special, alphabet = ["<pad>", "<|im_start|>", "<|im_end|>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=8192, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([_corpus()], trainer)
    return tokenizer


class Text:
    def __init__(self) -> None:
        self._starts = [start for start, _ in _tokenizer().encode(_corpus()).offsets]
        self._chance, self._run, self._numbers = np.random.default_rng(0), uuid4().hex[:4], count()

    def passage(self, tokens: int) -> str:
        """Of about so many tokens, give or take a third."""
        tokens = int(tokens * self._chance.uniform(2 / 3, 4 / 3))
        first = self._chance.integers(len(self._starts) - tokens)
        return _corpus()[self._starts[first] : self._starts[first + tokens]].strip()

    def prompt(self, tokens: int) -> str:
        """Its opening is new, so that no server has it cached."""
        return f"{self._run}{next(self._numbers)}. {self.passage(tokens)}"


def write_checkpoint(model: str, tiny: bool, device: str) -> str:
    path = ROOT / f"gpu-{model}{'-tiny' if tiny else ''}"
    if not (path / "tokenizer.json").exists():
        (family, shape), steps = SHAPES[model], model == "steps"
        sizes = _COMMON | (TINY if tiny else shape)
        config = AutoConfig.for_model(family, vocab_size=8192, num_labels=2 if steps else 1, **sizes)
        loader: Any = AutoModelForTokenClassification if steps else AutoModelForSequenceClassification
        torch.manual_seed(0)
        with torch.device(device):
            weights = loader.from_config(config, dtype=torch.bfloat16)
        weights.save_pretrained(path, max_shard_size="2GB")
        del weights
        torch.cuda.empty_cache()
        special = {"pad_token": "<pad>", "eos_token": "<|im_end|>"}
        PreTrainedTokenizerFast(tokenizer_object=_tokenizer(), chat_template=_CHATML, **special).save_pretrained(path)
    return str(path)
