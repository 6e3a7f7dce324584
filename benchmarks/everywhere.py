"""The same real answers through every route, adapter and command, beside `/score`.

The model has two layers, so that what an interface adds is not hidden behind the model's own time.
"""

import argparse
import asyncio
import gzip
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count, cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.load import post_all
from benchmarks.models import checkpoint
from benchmarks.server import running
from rewardserve.client import Client, trl

_REWARDS = """
server.record = "{scratch}/record"
rewards.bt = {{ path = "{bt}", default = true }}
rewards.orm.path = "{orm}"
rewards.routed = {{ type = "route", by = "task", routes = {{ chat = "bt" }} }}
rewards.judged = {{ type = "pairwise", function = "{scratch}/judge.py:longer", opponents = 4 }}
"""
_JUDGE = "def longer(a, b): return 'A' if len(a) > len(b) else 'B'"
_ANSWERS = 8
_SIZES = (4, 250)
_CALLERS = 16


class Group(NamedTuple):
    prompt: str
    answers: list[str]
    ratings: list[float]

    @property
    def texts(self) -> list[str]:
        return [f"{self.prompt}\n{answer}" for answer in self.answers]


def read_groups(data: Path) -> list[Group]:
    """LLMFAO's answers by many models, in groups of eight, with the crowd's ratings."""
    groups = []
    for line in (data / "llmfao/rated.jsonl").read_text().splitlines():
        row = json.loads(line)
        rated = [(text, round(score, 1)) for text, score in zip(row["completions"], row["scores"], strict=True)]
        for start in range(0, len(rated) - _ANSWERS + 1, _ANSWERS):
            texts, ratings = zip(*rated[start : start + _ANSWERS], strict=True)
            groups.append(Group(row["prompt"], list(texts), list(ratings)))
    random.Random(0).shuffle(groups)
    return groups


@dataclass
class Ways:
    url: str
    scratch: Path
    groups: list[Group]

    def routes(self) -> dict[str, Callable[[], object]]:
        def post(route: str, body: Callable[[Group], dict[str, Any]], **options: Any) -> Callable[[], object]:
            return partial(post_all, self.url + route, [body(group) | options for group in self.groups], _CALLERS)

        def ours(group: Group) -> dict[str, Any]:
            return {"prompt": group.prompt, "completions": group.answers}

        def documents(group: Group) -> dict[str, Any]:
            return {"query": group.prompt, "documents": group.answers}

        def texts(field: str) -> Callable[[Group], dict[str, Any]]:
            return lambda group: {field: group.texts}

        prompts = [group.prompt for group in self.groups for _ in group.answers]
        answers = [answer for group in self.groups for answer in group.answers]
        return {
            "/score": post("/score", ours),
            "/score, a route to the model": post("/score", ours, model="routed", metadata={"task": "chat"}),
            "/score, a pairwise function": post("/score", ours, model="judged"),
            "/rerank with vote": post("/rerank", ours, vote=True),
            "/v1/score": post("/v1/score", lambda group: {"queries": group.prompt, "documents": group.answers}),
            "/vllm/v1/rerank": post("/vllm/v1/rerank", documents),
            "/sglang/v1/rerank": post("/sglang/v1/rerank", documents),
            "/sglang/v1/score": post("/sglang/v1/score", lambda group: {"query": group.prompt, "items": group.answers}),
            "/tei/rerank": post("/tei/rerank", lambda group: {"query": group.prompt, "texts": group.answers}),
            "/encode": post("/encode", texts("text")),
            "/v1/classify": post("/v1/classify", texts("input")),
            "/predict": post("/predict", lambda group: {"inputs": [[text] for text in group.texts]}),
            "/v1/embeddings, base64": post("/v1/embeddings", texts("input"), encoding_format="base64"),
            "/pooling, every token": post("/pooling", texts("input"), model="orm"),
            "AsyncRewardFunction": lambda: asyncio.run(trl.AsyncRewardFunction(self.url)(prompts, answers)),
            "Client.score, one call at a time": partial(self._in_turn, Client.score),
            "Client.vote, one call at a time": partial(self._in_turn, Client.vote),
        }

    def commands(self) -> dict[str, Callable[[], object]]:
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        rows = [
            {"prompt": prompt, "completions": answers, "ratings": ratings, "quality": ratings}
            for prompt, answers, ratings in self.groups
        ]
        data = folder / "rows.jsonl.gz"
        data.write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
        model = shutil.copytree(checkpoint("bt", shallow=True), folder / "model")
        score = f"rewardserve score {data} --url {self.url}"
        measure = f"--data {data} --url {self.url}"
        train = f"rewardtrain bt --model {model} --data {data} --output {folder}/trained --cpu"
        lines = {
            "score, gzipped": f"{score} --output {folder}/scored.jsonl",
            "score --sft --preferences": f"{score} --sft {folder}/sft.jsonl --preferences {folder}/dpo.jsonl",
            "eval": f"rewardtrain eval {measure}",
            "eval, two models": f"rewardtrain eval {measure} --model bt --model orm",
            "audit": f"rewardtrain audit {measure}",
            "calibrate": f"rewardtrain calibrate --model {model} --data {data}",
            "report, on all of the above": f"rewardtrain report {self.scratch}/record --output {folder}/report.html",
            "bt": train,
            "bt --ties --length-control": f"{train} --ties --length-control",
            "bt --objectives": f"{train} --objectives quality=1",
        }
        return {name: partial(_run, line) for name, line in lines.items()}

    def _in_turn(self, call: Callable[..., object]) -> None:
        with Client(self.url) as client:
            for group in self.groups:
                call(client, group.prompt, group.answers)


def _run(line: str) -> None:
    done = subprocess.run([sys.executable, "-m", *line.split()], capture_output=True, text=True)
    if done.returncode:
        print(f"{line}: {done.stderr[-300:]}", file=sys.stderr)
    done.check_returncode()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.everywhere", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that docs/data.md describes")
    parser.add_argument("--only", nargs="+", default=[""], help="words in the names of the ways to run")
    flags = parser.parse_args()
    groups = read_groups(flags.data)
    numbers = count()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        (scratch / "judge.py").write_text(_JUDGE)
        paths = {kind: checkpoint(kind, shallow=True) for kind in ("bt", "orm")}
        config = scratch / "rewards.toml"
        config.write_text(_REWARDS.format(scratch=scratch, **paths))
        with running("rewardserve", "serve", "--config", config, "--device", "cpu") as server:

            def ways(size: int) -> dict[str, Callable[[], object]]:
                # A new number opens each prompt, so that nothing comes from the cache.
                chosen = islice(cycle(groups), size)
                unseen = [group._replace(prompt=f"{next(numbers)}. {group.prompt}") for group in chosen]
                made = Ways(server.url, scratch, unseen)
                return made.routes() | made.commands()

            def seconds(name: str, size: int) -> float:
                ask = ways(size)[name]
                began = time.perf_counter()
                ask()
                return time.perf_counter() - began

            for name in ("/score", "/rerank with vote", "/score, a pairwise function"):  # Starts their workers.
                seconds(name, 4 * _CALLERS)
            print("| Way |", *(f"{_ANSWERS * size:,} answers, s |" for size in _SIZES), "\n|---|---|---|")
            for name in ways(1):
                if any(word in name for word in flags.only):
                    print(f"| {name} |", *(f"{seconds(name, size):.3g} |" for size in _SIZES), flush=True)


if __name__ == "__main__":
    main()
