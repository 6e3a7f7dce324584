"""What the service costs beyond the model: a call's CPU time, its start, and its memory over time."""

import argparse
import subprocess
import sys
import time
from collections.abc import Sequence
from itertools import product
from statistics import median

import numpy as np

from benchmarks.load import post_all
from benchmarks.models import checkpoint, tiny_checkpoint, words
from benchmarks.server import Server, running
from rewardserve.model.probes import PROBES

_PLAIN_LOAD = """
import os, sys
from transformers import AutoModelForSequenceClassification as Model, AutoTokenizer
Model.from_pretrained(sys.argv[1]), AutoTokenizer.from_pretrained(sys.argv[1])
os._exit(0)
"""


def call_cost() -> None:
    """CPU time for a one-item call whose tokens are all cached, so that the model takes no part in it."""
    generator = np.random.default_rng(0)
    texts = [" ".join(probe.text for probe in generator.permutation(np.array(PROBES))[:3]) for _ in range(256)]
    sizes = {
        "24 words": (
            tiny_checkpoint(),
            [{"prompt": words(generator, 12), "completion": words(generator, 12)} for _ in range(256)],
        ),
        "a chat of 170 tokens": (
            checkpoint("bt", shallow=True),
            [{"prompt": f"{n // 4}. {texts[n // 4]}", "completion": texts[n]} for n in range(256)],
        ),
    }
    print("| Item | Fronts | Calls a second | CPU µs a call | × bare | The engine's process, × bare |")
    print("|---|---|---|---|---|---|")
    for (name, (path, bodies)), fronts in product(sizes.items(), (0, 1, 2)):
        with (
            running("uvicorn", "benchmarks.echo:app", "--no-access-log") as echo,
            running("rewardserve", "serve", path, "--device", "cpu", "--fronts", fronts) as ours,
        ):
            post_all(f"{ours.url}/score", bodies, 64)
            rounds = [[*_cost(ours, bodies * 24), *_cost(echo, bodies * 24)] for _ in range(5)]
        rate, total, engine, _, bare, _ = np.median(rounds, axis=0)
        cells = f"{rate:,.0f}", f"{total * 1e6:.0f} (bare: {bare * 1e6:.0f})", f"{total / bare:.1f}"
        print(f"| {name}", fronts, *cells, f"{engine / bare:.2f} |" if fronts else "|", sep=" | ")


def _cost(server: Server, bodies: Sequence[object]) -> tuple[float, float, float]:
    """Calls a second from 64 callers, and CPU seconds a call in all the server's processes and in the engine's."""
    processes, engine = server.processes(), server.logged_pids("the engine's process has started")
    before = np.array([sum(process.cpu_times()[:2]) for process in processes])
    seconds = post_all(f"{server.url}/score", bodies, 64).seconds
    spent = (np.array([sum(process.cpu_times()[:2]) for process in processes]) - before) / len(bodies)
    return len(bodies) / seconds, spent.sum(), spent[[process.pid in engine for process in processes]].sum()


def start() -> None:
    path, ours, plain = checkpoint("bt"), [], []
    for _ in range(5):
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", _PLAIN_LOAD, path], check=True, capture_output=True)
        plain.append(time.perf_counter() - began)
        began = time.perf_counter()
        with running("rewardserve", "serve", path, "--device", "cpu") as server:
            post_all(f"{server.url}/score", [{"prompt": "2+2?", "completion": "4"}])
            ours.append(time.perf_counter() - began)
    mine, bare = median(ours), median(plain)
    print(f"start to first score: {mine:.1f} s; plain transformers' load: {bare:.1f} s; ratio {mine / bare:.2f}")


def memory() -> None:
    """Eight rollouts to a prompt. The cache is full within the first tenth of the requests."""
    generator = np.random.default_rng(0)
    with running("rewardserve", "serve", checkpoint("bt"), "--device", "cpu") as server:
        for sent in range(1000, 10_001, 1000):
            prompts = [words(generator, int(generator.integers(2, 12))) for _ in range(125)]
            bodies = [{"prompt": prompt, "completion": words(generator, 1)} for prompt in prompts for _ in range(8)]
            post_all(f"{server.url}/score", bodies, 16)
            print(f"after {sent:,} requests: {server.memory_mb('VmRSS'):,.0f} MB", flush=True)
        print(f"peak: {server.memory_mb():,.0f} MB")


if __name__ == "__main__":
    parts = {"call": call_cost, "start": start, "memory": memory}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    for part in parser.parse_args().only:
        parts[part]()
