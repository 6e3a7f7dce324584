"""Does anything grow faster than its input? Each job runs at two sizes, ten times apart, on a 2-layer model."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.load import post_all
from benchmarks.models import BACKBONE, checkpoint
from benchmarks.server import running
from rewardserve.client import Client

Job = Callable[[int], Callable[[], object]]
"""Makes the input of a size, and gives the call that is timed."""

_REWARDS = """
server.policy_tokenizer = "{policy}"
rewards.bt = {{ path = "{bt}", default = true }}
rewards.orm.path = "{orm}"
rewards.prm.path = "{prm}"
rewards.math.type = "math"
rewards.exact.type = "exact"
rewards.format.type = "format"
rewards.length = {{ type = "length", limit = 300 }}
rewards.python = {{ type = "python", function = "{function}:count" }}
rewards.tests.type = "tests"
rewards.mixture = {{ type = "sum", weights = {{ bt = 0.1, exact = 1, format = 0.1, length = 1 }} }}
"""
_WORDS = ["the", "sum", "of", "two", "numbers", "is", "not", "small", "so", "we", "add", "half", "and", "then", "stop"]
_CODE = {"completion": "def add(a, b): return a + b", "reference": ["assert add(1, 2) == 3"]}


def text(words: int = 12) -> str:
    return " ".join(random.choices(_WORDS, k=words))


def texts(count: int) -> list[str]:
    return [text() for _ in range(count)]


def chat(turns: int) -> list[dict[str, str]]:
    return [{"role": ("user", "assistant")[n % 2], "content": text()} for n in range(turns)]


def solved() -> dict[str, Any]:
    return {"prompt": text(), "completion": f"{text(60)} \\boxed{{{random.randrange(10**6)}}}", "reference": 7}


def server_jobs(url: str) -> dict[tuple[str, int], Job]:
    def post(body: Callable[[int], Any], route: str = "/score", **options: Any) -> Job:
        return lambda n: partial(post_all, url + route, [body(n) | options])

    def group(n: int) -> dict[str, Any]:
        return {"prompt": text(4000), "completions": texts(n)}

    def rollouts(n: int) -> dict[str, Any]:
        turns = [f"system\n{text()}<|im_end|>", f"user\n{text(4000)}<|im_end|>", "assistant"]
        prompt = "".join(f"<|im_start|>{turn}\n" for turn in turns)
        return {"prompts": [prompt] * n, "query": [prompt + each for each in texts(n)]}

    def sent(n: int) -> Callable[[], object]:
        items = [{"prompt": text(), "completion": text()} for _ in range(n)]
        return partial(Client(url, model="length").score_items, items)

    rules = ("math", "exact", "format", "length", "python", "mixture")
    return {
        **{
            (f"completions of a 4,000-token prompt, {kind}", 1000): post(group, model=kind)
            for kind in ("bt", "orm", "prm")
        },
        ("the same, to /get_reward", 1000): post(rollouts, "/get_reward"),
        ("completions of a prompt that is cut", 1000): post(
            lambda n: {"prompt": text(20_000), "completions": texts(n)}, truncate="prompt"
        ),
        ("completions of a 200-turn prompt", 1000): post(lambda n: {"prompt": chat(199), "completions": texts(n)}),
        ("steps", 500): post(lambda n: {"prompt": text(), "completion": {"steps": texts(n)}}, model="prm"),
        ("turns in a prompt", 200): post(lambda n: {"prompt": chat(n + 1), "completion": text()}),
        ("turns in a completion", 200): post(lambda n: {"prompt": text(), "completion": chat(n)[1:]}, model="orm"),
        ("characters, to math", 200_000): post(lambda n: solved() | {"completion": text(n // 4) + " 7"}, model="math"),
        **{
            (f"items, {name}", 5000): post(lambda n: {"items": [solved() for _ in range(n)]}, model=name)
            for name in rules
        },
        ("items, tests", 100): post(lambda n: {"items": [{"prompt": text(), **_CODE}] * n}, model="tests"),
        ("items, Client", 200_000): sent,
    }


def command_jobs(url: str, scratch: Path) -> dict[tuple[str, int], Job]:
    def command(line: str, row: Callable[[], Any]) -> Job:
        def prepare(n: int) -> Callable[[], object]:
            folder = Path(tempfile.mkdtemp(dir=scratch))
            (folder / "rows.jsonl").write_text("\n".join(json.dumps(row()) for _ in range(n)))
            words = line.format(data=folder / "rows.jsonl", output=folder / "output").split()
            return partial(subprocess.run, [sys.executable, "-m", *words], check=True, capture_output=True)

        return prepare

    def training(kind: str, row: Callable[[], Any], options: str = "") -> Job:
        model = checkpoint(kind, shallow=True)
        return command(f"rewardtrain {kind} --model {model} --data {{data}} --output {{output}} --cpu {options}", row)

    def pair() -> dict[str, Any]:
        return {"prompt": text(), "chosen": text(), "rejected": text()}

    def rated() -> dict[str, Any]:
        return {"prompt": text(), "completions": texts(4), "scores": [3, 2, 1, 0]}

    def outcome() -> dict[str, Any]:
        return {"prompt": text(), "completion": text(), "label": random.random() < 0.5}

    def steps() -> dict[str, Any]:
        return {"prompt": text(), "completions": texts(2), "labels": [True, False]}

    return {
        ("rows, score", 1_000_000): command(
            f"rewardserve score {{data}} --url {url} --model length --output {{output}}", outcome
        ),
        ("rows, score by group", 1_000_000): command(
            f"rewardserve score {{data}} --url {url} --model length --normalize group --output {{output}}",
            lambda: {"prompt": text(4), "completion": text()},
        ),
        ("rows, eval", 100_000): command(f"rewardtrain eval --data {{data}} --url {url} --model length", rated),
        ("rows, winrate", 100_000): command(
            f"rewardtrain winrate {{data}} {{data}} --url {url} --model length", outcome
        ),
        ("rows, training on pairs", 4000): training("bt", pair),
        ("rows, training Plackett-Luce", 4000): training("bt", rated, "--loss plackett-luce"),
        ("rows, training an orm", 4000): training("orm", outcome),
        ("rows, training a prm", 4000): training("prm", steps),
        ("rows, training a frozen head", 4000): training("bt", pair, "--freeze-backbone"),
    }


def report(jobs: Iterable[tuple[tuple[str, int], Job]]) -> None:
    print("| What grows | To | A tenth, s | All, s | Ratio |\n|---|---|---|---|---|")
    for (name, size), job in jobs:
        seconds = []
        for call in map(job, (size // 10, size)):
            began = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - began)
        print(
            f"| {name} | {size:,} | {seconds[0]:.3g} | {seconds[1]:.3g} | {seconds[1] / seconds[0]:.1f} |", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.growth", description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="words in the names of the jobs to run")
    wanted = parser.parse_args().only
    random.seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        (function := Path(scratch, "words.py")).write_text("def count(completion): return len(completion.split())")
        paths = {kind: checkpoint(kind, shallow=True) for kind in ("bt", "orm", "prm")}
        (config := Path(scratch, "rewards.toml")).write_text(
            _REWARDS.format(policy=BACKBONE, function=function, **paths)
        )
        with running("rewardserve", "serve", "--config", config, "--device", "cpu") as server:
            for rule in ("math", "mixture", "python"):  # Starts their workers.
                post_all(f"{server.url}/score", [{"items": [solved() for _ in range(100)], "model": rule}])
            jobs = server_jobs(server.url) | command_jobs(server.url, Path(scratch))
            report((key, job) for key, job in jobs.items() if any(word in key[0] for word in wanted))


if __name__ == "__main__":
    main()
