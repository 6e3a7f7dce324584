"""Speed, latency and exactness through HTTP, on random models of real shapes. It downloads nothing.

To time vLLM beside it, run it first with --write, which prints the commands that serve the same checkpoints.
"""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import Any

import httpx
import numpy as np
import torch
from transformers import AutoModelForSequenceClassification
from transformers.utils import logging

from benchmarks.gpu_models import SHAPES, Text, write_checkpoint
from benchmarks.gpu_workloads import ONE_CALLER, WORKLOADS, Chain, Workload, short_groups
from benchmarks.load import Timing, post_all, post_chains
from benchmarks.rounding import compare
from benchmarks.server import running

# The large model is about ten times as slow.
_SHARE_OF_WORK = {"small": 1.0, "steps": 1.0, "large": 0.1}
_VLLM_OPTIONS = {
    "small": "--api-server-count 6 --gpu-memory-utilization 0.15",
    "steps": '--api-server-count 6 --gpu-memory-utilization 0.15 --pooler-config \'{"task": "token_classify"}\'',
    "large": "--api-server-count 2 --gpu-memory-utilization 0.3",
}
_VLLM_TUNING = "--runner pooling --enable-prefix-caching --max-num-batched-tokens 16384 --max-num-seqs 512"


@dataclass
class Race:
    flags: argparse.Namespace
    text: Text
    ratios: dict[str, list[float]] = field(default_factory=lambda: {"0.6B": [], "8B": []})
    summary: dict[str, str] = field(default_factory=dict)

    def run(self, model: str) -> None:
        path, size = write_checkpoint(model, self.flags.tiny, self.flags.device), "8B" if model == "large" else "0.6B"
        with self._serving(path) as url:
            for workload in WORKLOADS:
                if workload.steps != (model == "steps"):
                    continue
                ours, theirs = (self._rate(workload, timing) for timing in self._time(workload, model, url))
                row = f"{ours:,.0f} items/s, vLLM {theirs:,.0f}, {ours / theirs:.2f}×"
                print(f"{size}, {workload.name}: {row}", flush=True)
                self.ratios[size].append(ours / theirs)
                if model == "small" and workload.name == "one item a call":
                    self.summary["One-item calls a second"] = f"{ours:,.0f} (vLLM: {theirs:,.0f})"
            if model == "small":
                ours, theirs = (
                    each.percentile_ms(50) if each else np.nan for each in self._time(ONE_CALLER, model, url)
                )
                self.summary["One caller, p50"] = f"{ours:.1f} ms (vLLM: {theirs:.1f})"
                self._exactness(path, url)

    def report(self) -> None:
        print("\n| Measure | Result |\n|---|---|")
        for size, ratios in self.ratios.items():
            if ratios and np.isfinite(ratios).all():
                print(f"| {size}, {len(ratios)} workloads, × vLLM | {geometric_mean(ratios):.2f} |")
        for name, result in self.summary.items():
            print(f"| {name} | {result} |")

    @contextmanager
    def _serving(self, path: str) -> Iterator[str]:
        with running("rewardserve", "serve", path, "--device", self.flags.device, *self.flags.options) as server:
            warnings = [line for line in server.log().splitlines() if '"level": "warning"' in line]
            print(_shown(server.url), *warnings, sep="\n", flush=True)
            yield server.url

    def _time(self, workload: Workload, model: str, url: str) -> tuple[Timing, Timing | None]:
        """Ours, and the faster of vLLM given text and given token ids. Each gets prompts of its own."""
        groups = max(2, round(workload.groups * self.flags.scale * _SHARE_OF_WORK[model]))

        def timed(to: str, translate: Callable[[list[Chain]], list[Chain]]) -> Timing:
            for count in (max(1, groups // 8), groups):  # The first is a warm-up.
                timing = post_chains(to, translate(workload.chains(self.text, count)), workload.callers)
            return timing

        ours, vllm = timed(f"{url}/score", lambda chains: chains), self.flags.vllm.get(model)
        if not vllm:
            return ours, None
        route = vllm + ("/pooling" if workload.steps else "/classify")
        try:
            theirs = [timed(route, _for_vllm(url, form, workload.steps)) for form in ("text", "token_ids")]
        except (OSError, EOFError, RuntimeError) as error:
            print(f"vLLM failed: {error!r:.300}")
            return ours, None
        return ours, max(theirs, key=lambda timing: len(timing.replies) / timing.seconds)

    def _rate(self, workload: Workload, timing: Timing | None) -> float:
        return workload.items_per_call * len(timing.replies) / timing.seconds if timing else np.nan

    def _exactness(self, path: str, url: str) -> None:
        """Together, and then one by one on a cache that swaps have emptied."""
        bodies = [body for [body] in short_groups(self.text, max(4, round(192 * self.flags.scale)))]
        together = np.array([reply["scores"] for reply in post_all(f"{url}/score", bodies, 64).replies])
        held = []
        for _ in range(3):
            post_all(f"{url}/models/{_shown(url)['name']}/reload", [{}])
            held.append(_device_mib(url))
        items = [{"prompt": body["prompt"], "completion": each} for body in bodies for each in body["completions"]]
        alone = np.array([reply["scores"] for reply in post_all(f"{url}/score", items).replies])
        sequences = [reply["items"][0]["token_ids"] for reply in post_all(f"{url}/render", items).replies]
        exact, half = (
            _plain(path, dtype, self.flags.device, sequences).reshape(together.shape)
            for dtype in (torch.float32, torch.bfloat16)
        )
        errors = compare(together, exact)[0], compare(half, exact)[0]
        self.summary["Error, of a group's spread"] = "{:.1%} (transformers in bfloat16: {:.1%})".format(*errors)
        self.summary["Same bits alone as in a batch"] = f"{np.mean(alone.ravel() == together.ravel()):.0%} of scores"
        self.summary["Device memory after each of three swaps"] = ", ".join(f"{mib:,.0f}" for mib in held) + " MiB"


def _shown(url: str) -> dict[str, Any]:
    [model] = httpx.get(f"{url}/models", trust_env=False).json()["models"]
    return {key: model.get(key) for key in ("name", "device", "attention", "dtype", "batch_invariant", "cache_tokens")}


def _device_mib(url: str) -> float:
    lines = httpx.get(f"{url}/metrics", trust_env=False).text.splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith("rewardserve_device_memory")) / 2**20


def _for_vllm(url: str, form: str, steps: bool) -> Callable[[list[Chain]], list[Chain]]:
    """Our server renders the calls, before the clock starts."""
    options = {"use_activation": False, "add_special_tokens": False} | ({"task": "token_classify"} if steps else {})

    def translate(chains: list[Chain]) -> list[Chain]:
        replies = iter(post_chains(f"{url}/render", chains, 16).replies)
        return [
            [{"input": [item[form] for item in next(replies)["items"]], **options} for _ in each] for each in chains
        ]

    return translate


@torch.inference_mode()
def _plain(path: str, dtype: torch.dtype, device: str, sequences: list[list[int]]) -> Any:
    """Padding goes on the right, where a causal model cannot see it."""
    model, scores = AutoModelForSequenceClassification.from_pretrained(path, dtype=dtype).to(device), []
    for start in range(0, len(sequences), 32):
        rows = [torch.tensor(ids) for ids in sequences[start : start + 32]]
        hidden = model.model(torch.nn.utils.rnn.pad_sequence(rows, True).to(device), use_cache=False).last_hidden_state
        scores += [model.score(states[len(row) - 1]).item() for states, row in zip(hidden, rows, strict=True)]
    return np.array(scores)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--only", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument(
        "--vllm", nargs="+", default=[], metavar="MODEL=URL", help="such as small=http://127.0.0.1:8101"
    )
    parser.add_argument("--scale", type=float, default=0.5, help="of the number of requests")
    parser.add_argument("--tiny", action="store_true", help="two small layers for each model, to try it on a CPU")
    parser.add_argument("--write", action="store_true", help="only write the checkpoints")
    parser.add_argument("options", nargs="*", help="after --, for rewardserve serve")
    flags = parser.parse_args()
    flags.vllm = dict(each.split("=", 1) for each in flags.vllm if "=" in each)
    logging.disable_progress_bar()
    if flags.write:
        for port, model in enumerate(flags.only, start=8101):
            path = write_checkpoint(model, flags.tiny, flags.device)
            print(f"vllm serve {path} --port {port} {_VLLM_TUNING} {_VLLM_OPTIONS[model]}")
        return
    race = Race(flags, Text())
    try:
        for model in flags.only:
            race.run(model)
            torch.cuda.empty_cache()
    finally:
        race.report()


if __name__ == "__main__":
    main()
