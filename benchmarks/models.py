"""The checkpoints that are timed. `python -m benchmarks.models` writes them, for a peer to serve too."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

from rewardserve.model.files import Folder
from rewardserve.model.formats.native import write_spec
from rewardserve.model.formats.stock import make_spec

ROOT = Path("runs/benchmarks")
BACKBONE = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WORDS = 50_000
# Two layers, so that the service around the model is what shows.
TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 8}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}


def checkpoint(kind: str, shallow: bool = False) -> str:
    """SmolLM2-135M with a seeded random head of that kind, or the encoder. A `shallow` one keeps only its tokenizer."""
    if kind == "encoder":
        return ENCODER
    if not (path := ROOT / (kind + "-shallow" * shallow)).exists():
        torch.manual_seed(0)
        loader: Any = AutoModelForSequenceClassification if kind == "bt" else AutoModelForTokenClassification
        config = AutoConfig.from_pretrained(BACKBONE, num_labels=1 + (kind == "prm"), **(TINY if shallow else {}))
        build = loader.from_config if shallow else partial(loader.from_pretrained, BACKBONE)
        build(config=config, dtype=torch.float32).save_pretrained(path)
        AutoTokenizer.from_pretrained(BACKBONE).save_pretrained(path)
        if kind == "orm":
            write_spec(path, make_spec(Folder(str(path)), "orm"))
        if kind == "prm":
            write_spec(path, make_spec(Folder(str(path)), "prm", step_marker="\n\n", classes=("wrong", "correct")))
    return str(path)


def random_checkpoint(name: str, dtype: torch.dtype, seed: int = 0, **shape: int) -> str:
    """A Qwen3 scorer that needs no download. Each of the words w0, w1 and so on is one token."""
    if not (path := ROOT / name).exists():
        backend = Tokenizer(models.WordLevel({f"w{n}": n for n in range(WORDS)} | {"<unk>": WORDS}, "<unk>"))
        backend.pre_tokenizer = pre_tokenizers.Whitespace()
        template = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=template)
        config = AutoConfig.for_model("qwen3", **{"vocab_size": len(tokenizer), "num_labels": 1} | shape)
        torch.manual_seed(seed)
        AutoModelForSequenceClassification.from_config(config, dtype=dtype).save_pretrained(path)
        tokenizer.save_pretrained(path)
    return str(path)


def tiny_checkpoint(seed: int = 0) -> str:
    return random_checkpoint(f"tiny-{seed}", torch.float32, seed, **TINY)


def words(generator: Any, count: int) -> str:
    return " ".join(f"w{n}" for n in generator.integers(WORDS, size=count))


if __name__ == "__main__":
    print(*map(checkpoint, ("bt", "orm", "prm")), sep="\n")
