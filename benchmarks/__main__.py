"""Times each workload through a new rewardserve server, beside the plain loop and vLLM."""

import argparse
from contextlib import ExitStack
from pathlib import Path

from transformers.utils import logging

from benchmarks.load import Timing, post_all
from benchmarks.models import checkpoint
from benchmarks.peers import PlainLoop, peak_flops, time_vllm
from benchmarks.report import Result, draw, print_report
from benchmarks.server import running
from benchmarks.workloads import WORKLOADS, Rows, Workload
from rewardserve.backends.tree import fold
from rewardserve.model.arrays import ints

_WARM_UP = {"prompt": "Count.", "completions": ["one two three " * 40, "1, 2, 3"]}


def measure(workload: Workload, flags: argparse.Namespace) -> Result:
    """Contenders take turns within each round, so that a slow minute of the machine's falls on all of them."""
    per_token = workload.kind in ("orm", "prm")
    vllm = None if workload.kind == "encoder" else flags.vllm_per_token if per_token else flags.vllm
    variants: dict[str, list[str]] = {"ours": []} | (
        {"int8": ["--quantize", "int8"]} if flags.int8 and workload.kind == "bt" else {}
    )
    command = ["rewardserve", "serve", checkpoint(workload.kind), "--device", "cpu"]
    command += [] if workload.kind == "encoder" else ["--max-length", "8000"]
    plain, result = PlainLoop(workload.kind), Result(workload)
    with ExitStack() as stack:
        servers = {name: stack.enter_context(running(*command, *options)) for name, options in variants.items()}
        for server in servers.values():
            post_all(f"{server.url}/score", [_WARM_UP])
        if vllm:
            time_vllm(vllm, per_token, [[{"token_ids": list(range(100, 220))}]], 1)
        for seed in range(flags.seed, flags.seed + flags.rounds):
            bodies = workload.requests(Rows(flags.data, seed))
            timings = {name: post_all(f"{s.url}/score", bodies, workload.callers) for name, s in servers.items()}
            rendered = [reply["items"] for reply in post_all(f"{servers['ours'].url}/render", bodies).replies]
            if workload.peers and vllm:
                timings["vLLM"] = time_vllm(vllm, per_token, rendered, workload.callers)
            if workload.peers:
                timings["plain"] = plain.time(rendered)
            for name, timing in timings.items():
                result.timings[name] = result.timings.get(name, Timing(0, [], [])) + timing
            sequences = [ints(item["token_ids"]) for items in rendered for item in items]
            tokens = sum(map(len, sequences))
            distinct = tokens if workload.kind == "encoder" else sum(len(run.ids) for run in fold(sequences)[0])
            for item in (item for body in bodies for item in body.get("items", [body])):
                result.prompts += [repr(item["prompt"])] * len(item.get("completions", [None]))
            result.tokens += tokens
            result.distinct += distinct
            result.limit_seconds += distinct * plain.flop_per_token / peak_flops()
        result.peak_mb = servers["ours"].memory_mb()
    return result


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of files that docs/data.md lists")
    parser.add_argument("--seed", type=int, default=0, help="picks the rows")
    parser.add_argument("--rounds", type=int, default=1, help="sums this many seeds' rows")
    parser.add_argument("--only", nargs="+", help="names of workloads, or the families sequence, token and other")
    parser.add_argument("--int8", action="store_true", help="also time --quantize int8, on the bt workloads")
    parser.add_argument("--vllm", metavar="URL", help="a newly started vLLM that serves the bt checkpoint")
    parser.add_argument("--vllm-per-token", metavar="URL", help="another, whose task is token_classify")
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    flags = parser.parse_args()
    logging.disable_progress_bar()
    chosen = [each for each in WORKLOADS if not flags.only or {each.name, each.family} & set(flags.only)]
    if not chosen:
        parser.error(f"--only names none of: {', '.join(each.name for each in WORKLOADS)}")
    results = print_report(measure(workload, flags) for workload in chosen)
    if flags.chart:
        draw(results, flags.chart)


main()
