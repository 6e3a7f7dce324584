"""What each way of asking adds to the engine's own time, for GSM8K solutions on the 135M model."""

import argparse
import asyncio
import json
import tempfile
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.load import post_all
from benchmarks.models import checkpoint
from benchmarks.server import running
from rewardserve.client import Client, its_hub, trl, verl
from rewardserve.commands.score import score_file
from rewardserve.config import ExportOptions
from rewardtrain.data import read_rows
from rewardtrain.data.rows import Row
from rewardtrain.evaluation import evaluate
from rewardtrain.settings import DataSettings, EvalSettings

_REWARDS = """
rewards.bt = {{ path = "{bt}", default = true }}
rewards.orm.path = "{orm}"
rewards.prm = {{ path = "{prm}", step_separator = "\\n" }}
rewards.math.type = "math"
rewards.format.type = "format"
rewards.length = {{ type = "length", limit = 300 }}
rewards.mixture = {{ type = "sum", weights = {{ bt = 0.1, math = 1, format = 0.1, length = 1 }} }}
"""
_PROBLEMS = (1, 10)


def ways(url: str, client: Client, rows: list[Row], scratch: Path) -> dict[str, Callable[[], object]]:
    items = [row.model_dump(include={"prompt", "completions", "reference"}) for row in rows]
    pairs = [(item["prompt"], each) for item in items for each in item["completions"]]
    prompts, completions = zip(*pairs, strict=True)
    texts = [prompt + completion for prompt, completion in pairs]
    chats = [[{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in pairs]
    compared = [
        {"prompt": a, "chosen": b, "rejected": c} for (a, b), c in zip(pairs[::2], completions[1::2], strict=True)
    ]
    (file := scratch / "rows.jsonl").write_text("\n".join(map(json.dumps, items)))
    (scored := scratch / "scored.jsonl").unlink(missing_ok=True)

    def post(route: str, *bodies: Any) -> Callable[[], object]:
        return lambda: post_all(url + route, bodies, callers=len(bodies))

    async def as_verl_does() -> None:
        await asyncio.gather(*(verl.compute_score("gsm8k", b, None, {"prompt": a}, url=url) for a, b in pairs))

    return {
        **{f"/score, {name}": post("/score", {"items": items, "model": name}) for name in ("bt", "orm", "prm")},
        "/score, with three rules": post("/score", {"items": items, "model": "mixture"}),
        "/rerank": post("/rerank", *items),
        "/compare": post("/compare", *compared),
        "/get_reward": post("/get_reward", {"query": texts, "prompts": prompts}),
        "/slime": post("/slime", *({"prompt": a, "response": b} for a, b in pairs)),
        "/classify": post("/classify", {"input": texts}),
        "/v1/embeddings": post("/v1/embeddings", {"input": texts}),
        "/pooling": post("/pooling", {"input": texts, "model": "orm"}),
        "/v2/rerank": post("/v2/rerank", *({"query": row.prompt, "documents": row.completions} for row in rows)),
        "Client": lambda: client.score_items(items),
        "TRL": lambda: trl.RewardFunction(url)(prompts, completions),
        "verl": lambda: asyncio.run(as_verl_does()),
        "its_hub, outcome": lambda: its_hub.OutcomeRewardModel(url).score(chats),
        "its_hub, process": lambda: [
            its_hub.ProcessRewardModel(url, model="prm").score(item["prompt"], item["completions"]) for item in items
        ],
        "score": lambda: score_file(file, scored, {}, client, {}, ExportOptions()),
        "eval": lambda: evaluate(rows, client, {}, EvalSettings(data="", perturbed_pairs=2)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.interfaces", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that docs/data.md describes")
    source = str(parser.parse_args().data / "gsm8k/example_model_solutions.jsonl")
    unseen = reversed(read_rows(source, DataSettings(data="")))
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        paths = {kind: checkpoint(kind) for kind in ("bt", "orm", "prm")}
        (config := scratch / "rewards.toml").write_text(_REWARDS.format(**paths))
        with (
            running("rewardserve", "serve", "--config", config, "--device", "cpu") as server,
            Client(server.url) as client,
        ):

            def timed(name: str, problems: int) -> str:
                ask = ways(server.url, client, list(islice(unseen, problems)), scratch)[name]
                before, began = server.engine_seconds(), time.perf_counter()
                ask()
                taken, engine = time.perf_counter() - began, server.engine_seconds() - before
                return f"{taken:.2f} s, {taken / engine - 1:+.1%}"

            timed("/score, with three rules", 2)  # Starts the rules' workers.
            print("| Way |", *(f"{4 * count} solutions |" for count in _PROBLEMS), "\n|---|---|---|")
            for name in ways(server.url, client, [next(unseen)], scratch):
                print(f"| {name} |", *(f"{timed(name, count)} |" for count in _PROBLEMS), flush=True)


if __name__ == "__main__":
    main()
