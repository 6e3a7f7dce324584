"""What the stress checks send, and the plain scores that they hold every reply to."""

from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.models import words

Item = dict[str, str]


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise SystemExit(f"failed: {otherwise}")


def rollouts(count: int, seed: int = 0) -> list[Item]:
    """Eight to a prompt, and all of one length."""
    generator = np.random.default_rng(seed)
    prompts = [words(generator, 48) for _ in range(count // 8)]
    return [{"prompt": prompt, "completion": words(generator, 16)} for prompt in prompts for _ in range(8)]


@torch.no_grad()
def plain_scores(path: str, items: list[Item]) -> list[float]:
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(path), AutoTokenizer.from_pretrained(path)
    ids = tokenizer([f"{item['prompt']}<end>{item['completion']}<end>" for item in items], return_tensors="pt")
    hidden = (model.model(part).last_hidden_state[:, -1] for part in ids["input_ids"].split(256))
    return [score for rows in hidden for score in model.score(rows)[:, 0].tolist()]


def require_right(scores: list[Any], expected: list[float]) -> None:
    gap = np.abs(np.array(scores, dtype=float) - expected).max()
    require(len(scores) == len(expected) and gap <= 1e-4, f"a score is off by {gap}")
