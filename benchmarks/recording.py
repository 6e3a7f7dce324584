"""What `--record` costs a server, and what a report on a large record takes."""

import argparse
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import orjson
import psutil

from benchmarks.load import post_all
from benchmarks.server import Server, running

_REWARDS = """
rewards.bt.path = "{path}"
rewards.math.type = "math"
rewards.length = {{ type = "length", limit = 300 }}
"""
_WORDS = [
    "so",
    "we",
    "add",
    "the",
    "two",
    "sums",
    "and",
    "then",
    "take",
    "away",
    "what",
    "is",
    "left",
    "of",
    "each",
    "bag",
]
_chance = random.Random(0)


def _text(words: int) -> str:
    return " ".join(_chance.choices(_WORDS, k=words)) + f". The answer is {_chance.randrange(9)}."


def _call(model: str, completions: int, words: int) -> Callable[[], dict[str, Any]]:
    return lambda: {
        "model": model,
        "prompt": _text(30),
        "reference": 4,
        "completions": [_text(words) for _ in range(completions)],
    }


# With the calls in a round, which takes about two seconds.
_WORKLOADS = {
    "a two-layer model, one short item a call": (_call("bt", 1, 10), 800),
    "a two-layer model, groups of 8": (_call("bt", 8, 100), 64),
    "math, one item a call": (_call("math", 1, 250), 1600),
    "math, groups of 16": (_call("math", 16, 250), 256),
    "length, groups of 16": (_call("length", 16, 250), 1600),
}


def _cpu_seconds(server: Server, bodies: list[dict[str, Any]]) -> float:
    """Of the process that answers, without a rule's workers. It sets the rate when the server is busy."""
    process = psutil.Process(server.pid)
    before = sum(process.cpu_times()[:2])
    post_all(f"{server.url}/score", bodies, callers=16)
    time.sleep(0.3)  # Until the last rows are written.
    return float(sum(process.cpu_times()[:2]) - before)


def time_recording(scratch: Path, rounds: int) -> None:
    """Two servers get the same calls at the same time on one core, so that the machine's drift falls on both."""
    from benchmarks.gpu_models import write_checkpoint  # Late, so that torch is no part of the report's memory.

    (config := scratch / "rewards.toml").write_text(_REWARDS.format(path=write_checkpoint("small", True, "cpu")))
    serve = "rewardserve", "serve", "--config", config, "--device", "cpu"
    own_core, *other_cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, other_cores[:1])
    with running(*serve) as plain, running(*serve, "--record", scratch / "record") as recording:
        os.sched_setaffinity(0, [own_core])
        for name, (make, calls) in _WORKLOADS.items():
            seconds = []
            for _ in range(rounds + 1):
                with ThreadPoolExecutor() as callers:
                    bodies = [make() for _ in range(calls)]
                    seconds.append(list(callers.map(_cpu_seconds, [plain, recording], [bodies, bodies])))
            del seconds[0]  # A warm-up.
            low, middle, high = quantiles(1 - off / on for off, on in seconds)
            each = 1e6 * median(off for off, _ in seconds) / calls
            print(f"{name}: {each:,.0f} µs a call; recording costs {middle:.1%} ({low:.1%} to {high:.1%})", flush=True)


def time_report(scratch: Path, rollouts: int) -> None:
    """Of groups of 8 with three parts, and about 2,000 characters each."""
    (folder := scratch / "large").mkdir()
    texts, began = [_text(_chance.randrange(100, 900)) for _ in range(1000)], datetime.now(UTC)
    for first in range(0, rollouts, 50_000):
        with (folder / f"{first}.jsonl").open("wb") as file:
            for n in range(first, min(first + 50_000, rollouts)):
                text = _chance.choice(texts)
                parts = {"right": n % 3 == 0, "helpful": _chance.gauss(0, 1), "brief": -len(text) / 4000}
                row = {"time": began + timedelta(seconds=n // 8), "model": "total", "fingerprint": "0", "parts": parts}
                row |= {"score": sum(parts.values()), "outcome": "scored", "length": len(text)}
                row |= {"prompt": [{"role": "user", "content": f"{n // 8} {texts[0][:200]}"}]}
                file.write(orjson.dumps(row | {"completion": [{"role": "assistant", "content": text}]}) + b"\n")
    size, start = sum(file.stat().st_size for file in folder.iterdir()), time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "rewardtrain", "report", folder, "--output", scratch / "report.html"], check=True
    )
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6
    print(
        f"a report on {rollouts:,} rollouts, {size / 1e9:.1f} GB: {time.perf_counter() - start:.0f} s, {peak:,.0f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recording", description=__doc__)
    parser.add_argument("what", choices=["recording", "report"])
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--rollouts", type=int, default=1_000_000)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if flags.what == "report":
            time_report(Path(scratch), flags.rollouts)
        else:
            time_recording(Path(scratch), flags.rounds)


if __name__ == "__main__":
    main()
