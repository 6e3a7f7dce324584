"""The cost of what RL's rollouts bring: long tool use, mixed tasks, and judges that meet many or write much."""

import argparse
import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import distribution
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.growth import solved, text
from benchmarks.load import post_all
from benchmarks.models import BACKBONE, checkpoint
from benchmarks.server import Server, running
from rewardserve.data.item import Item
from rewardserve.model.rendering.renderer import Renderer
from rewardserve.model.spec import Spec

_TEMPLATES = ("qwen3", "qwen3_5_think", "llama3_1", "mistral_nemo", "gptoss", "glm4moe", "gemma4", "gemma3", "smollm2")
_TOOL = {"name": "search", "description": "Searches.", "parameters": {"type": "object", "properties": {}}}
_MIXED = """
rewards.bt.path = "{bt}"
rewards.math.type = "math"
rewards.route = {{ type = "route", by = "task", routes = {{ bt = "bt", math = "math" }} }}
"""
_JUDGES = """
[rewards.writer]
type = "rubric"
path = "{judge}"
send = "verbatim"
template = "{{completion}}"
pattern = "(1)"
max_tokens = {tokens}
"""


def tool_calls() -> None:
    """Each rollout is new to its renderer, which so has to find a form for it first."""
    print("| Template | Kind | 50 calls, ms | 500 calls, ms | Ratio |\n|---|---|---|---|---|")
    tokenizer = AutoTokenizer.from_pretrained(BACKBONE)
    for name in _TEMPLATES:
        tokenizer.chat_template = distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()
        for kind in ("bt", "orm"):
            rounds = [[_render_seconds(tokenizer, kind, calls) for calls in (50, 500)] for _ in range(5)]
            few, many = np.median(rounds, axis=0) * 1000
            print(f"| {name} | {kind} | {few:.1f} | {many:.0f} | {many / few:.1f} |", flush=True)


def _render_seconds(tokenizer: Any, kind: Any, calls: int) -> float:
    turns: list[dict[str, Any]] = []
    for n in range(calls):
        call = {"id": f"call_{n}", "function": {"name": "search", "arguments": f'{{"query": "{text(6)}"}}'}}
        turns += [{"role": "assistant", "reasoning": text(20), "tool_calls": [call]}]
        turns += [{"role": "tool", "tool_call_id": call["id"], "content": text(40)}]
    body = {"prompt": text(), "completion": [*turns, {"role": "assistant", "content": text()}], "tools": [_TOOL]}
    renderer = Renderer(tokenizer, Spec(kind=kind, rendering="chat"), 10**6)
    began = time.perf_counter()
    renderer.render(Item.model_validate(body).samples()[0])
    return time.perf_counter() - began


def route() -> None:
    """Fresh rows each time, half for a model and half for a rule. The parts get theirs one after the other."""
    print("| Model | Rows | Parts, s | Route, s | Route ÷ parts |\n|---|---|---|---|---|")
    for shallow, rows in ((False, 32), (True, 16), (True, 4096)):
        with _serving(_MIXED.format(bt=checkpoint("bt", shallow))) as server:

            def seconds(model: str, *tasks: str, rows: int = rows) -> float:
                items = [solved() | {"metadata": {"task": task}} for _ in range(rows // 2) for task in tasks]
                return post_all(f"{server.url}/score", [{"model": model, "items": items}]).seconds

            def both(seconds: Any = seconds) -> tuple[float, float]:
                return seconds("bt", "bt") + seconds("math", "math"), seconds("route", "bt", "math")

            parts, routed = np.median([both() for _ in range(41 if rows == 16 else 8)][1:], axis=0)
        print(f"| {'2 layers' if shallow else '135M'} | {rows} | {parts:.3g} | {routed:.3g} | {routed / parts:.2f} |")


def ring() -> None:
    """How well a ring's scores order 16 completions, with a judge that is never wrong."""
    with tempfile.TemporaryDirectory() as scratch:
        (judge := Path(scratch, "judge.py")).write_text("def better(a, b): return 'A' if int(a) > int(b) else 'B'")
        table = 'rewards.{0} = {{ type = "pairwise", function = "{1}:better", opponents = {0}, concurrency = 2 }}'
        with _serving("\n".join(table.format(opponents, judge) for opponents in (2, 4, 8))) as server:
            groups = [sorted(random.sample(range(10**9), 16)) for _ in range(500)]
            for model in "248":
                bodies = [{"model": model, "prompt": "?", "completions": list(map(str, group))} for group in groups]
                replies = post_all(f"{server.url}/score", bodies).replies
                print(f"{model} opponents: {fmean(_spearman(reply['scores']) for reply in replies):.2f}")


def _spearman(scores: list[float]) -> float:
    ranks = [sum(other < score for other in scores) + scores.count(score) / 2 for score in scores]
    return float(np.corrcoef(ranks, range(len(scores)))[0, 1])


def writing(tokens: int = 96) -> None:
    """A local judge's greedy replies, beside transformers' `generate` on one padded batch."""
    model = AutoModelForCausalLM.from_pretrained(BACKBONE, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(BACKBONE, padding_side="left")
    with _serving(_JUDGES.format(judge=BACKBONE, tokens=tokens)) as server:
        for count in (1, 16):
            ours, theirs = [], []
            for _ in range(3):
                asked = [f"{text(random.randrange(50, 150))}. Write a long story about it." for _ in range(count)]
                body = {"prompt": "", "completions": asked, "on_error": "null"}
                ours.append(post_all(f"{server.url}/score", [body]).seconds)
                began, chats = time.perf_counter(), [[{"role": "user", "content": each}] for each in asked]
                inputs: Any = tokenizer.apply_chat_template(
                    chats, add_generation_prompt=True, padding=True, return_tensors="pt"
                )
                model.generate(**inputs, do_sample=False, max_new_tokens=tokens)
                theirs.append(time.perf_counter() - began)
            print(f"{count} replies of up to {tokens} tokens: {median(ours):.1f} s; generate: {median(theirs):.1f} s")


@contextmanager
def _serving(config: str) -> Iterator[Server]:
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as file:
        print(config, file=file, flush=True)
        with running("rewardserve", "serve", "--config", file.name, "--device", "cpu") as server:
            yield server


if __name__ == "__main__":
    jobs = {"calls": tool_calls, "route": route, "ring": ring, "writing": writing}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rollouts", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=jobs, default=list(jobs))
    random.seed(0)
    for job in parser.parse_args().only:
        jobs[job]()
