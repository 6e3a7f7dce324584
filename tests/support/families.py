"""Tiny checkpoints in the layouts of published reward models."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import tiny
from tests.support.spoiling import change_config

QUESTION, ANSWER, STEPS = "What is two plus two?", "It is 4.", ["Step 1: two plus two is four.", " So 4 ", "Done"]
LLAMA = tiny.TRIMMING


class Made:
    """A language model whose own head is swapped for other weights."""

    def __init__(self, path, architecture, shapes=None, tokenizer=None, model_type="qwen2", **config):
        self.path = Path(tiny.save(path, model_type, "causal", tokenizer=tokenizer, tie_word_embeddings=False))
        self.model = AutoModelForCausalLM.from_pretrained(path)
        self.head = {name: torch.randn(shape) * 0.3 for name, shape in (shapes or {}).items()}
        if shapes:
            weights = load_file(self.path / "model.safetensors")
            del weights["lm_head.weight"]
            save_file(weights | self.head, self.path / "model.safetensors")
            code = {"AutoConfig": "own.Config", "AutoModel": f"own.{architecture}"}
            code = {} if architecture.endswith("ForCausalLM") else code
            change_config(self.path, architectures=[architecture], auto_map=code, **config)
            (self.path / "own.py").write_text("raise SystemExit('remote code ran')")
        self.tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=False)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def chat_ids(self, messages):
        return self.encode(self.tokenizer.apply_chat_template(messages, tokenize=False))

    @torch.no_grad()
    def hidden(self, ids):
        return self.model.model(torch.tensor([ids])).last_hidden_state[0]

    @torch.no_grad()
    def logits(self, ids):
        return self.model(torch.tensor([ids])).logits[0]

    def layer(self, name, x):
        return functional.linear(x, self.head[f"{name}.weight"], self.head.get(f"{name}.bias"))


def mlp(outputs):
    return {"score.0.weight": (32, 32), "score.0.bias": 32, "score.2.weight": (outputs, 32), "score.2.bias": outputs}
