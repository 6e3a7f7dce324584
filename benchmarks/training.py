"""rewardtrain beside TRL's RewardTrainer: the same start, rows, order and settings, each in a process of its own."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks.gpu_models import Text, write_checkpoint
from benchmarks.models import checkpoint
from rewardserve.data.sample import as_turns
from rewardtrain.data import read_rows
from rewardtrain.data.rows import Row
from rewardtrain.plan import steps_of
from rewardtrain.settings import DataSettings, Settings

_RATE = 5e-5


class Real(NamedTuple):
    """SmolLM2-135M on real rows, for a CPU."""

    file: str
    most_characters: int
    batch: int = 8
    rows: int = 32
    untimed_steps: int = 0
    micro_batches: tuple[str, ...] = ("1", "2", "8")


class Made(NamedTuple):
    """Qwen3-0.6B's shape on made-up pairs, for a GPU. It needs no download."""

    prompt_tokens: int
    answer_tokens: int
    target: int
    """Pairs a second, on an H100."""
    batch: int = 32
    rows: int = 32 * 16
    untimed_steps: int = 3
    micro_batches: tuple[str, ...] = ("8", "16")


WORKLOADS: dict[str, Real | Made] = {
    "pairs": Real("hh-rlhf/harmless_base_test.jsonl", 3000),
    "groups": Real("qa-feedback/dev_feedback.jsonl", 4500),
    "short": Made(70, 130, target=185),
    "long": Made(800, 90, target=84),
}


def rows_of(work: Real | Made, options: argparse.Namespace) -> list[Row]:
    """Short enough that neither side drops any."""
    count = options.rows or work.rows
    if isinstance(work, Made):
        text = Text()
        made = ([text.passage(size) for size in (work.prompt_tokens, *[work.answer_tokens] * 2)] for _ in range(count))
        return [Row(line=n, prompt=f"{n}. {p}", completions=both, pairs=[(0, 1)]) for n, (p, *both) in enumerate(made)]
    usable = [
        row
        for row in read_rows(str(options.data / work.file), DataSettings(data=""))
        if row.preferences()
        and row.place >= 0.1
        and len({str(each) for each in row.completions}) == len(row.completions)
        and max(len(f"{row.prompt}{each}") for each in row.completions) < work.most_characters
    ]
    return usable[options.skip : options.skip + count]


def as_pairs(row: Row) -> list[dict[str, Any]]:
    sides = [as_turns(each, "assistant") for each in row.completions if isinstance(each, str | list)]
    return [
        {"prompt": as_turns(row.prompt, "user"), "chosen": sides[a], "rejected": sides[b]} for a, b in row.preferences()
    ]


def ours(model: str, rows: list[Row], batch: int, scratch: Path) -> float:
    from rewardtrain.run import train

    lines = (row.model_dump(include={"prompt", "completions", "pairs"}, exclude_none=True) for row in rows)
    (data := scratch / "rows.jsonl").write_text("\n".join(map(json.dumps, lines)))
    common: dict[str, Any] = {"batch_size": batch, "lr": _RATE, "warmup": 0, "validation": 0}
    train("bt", Settings(model=model, data=str(data), output=scratch / "out", **common))
    return float(json.loads((scratch / "out/log.json").read_text())[-1]["train_runtime"])


def trl(model: str, rows: list[Row], batch: int, scratch: Path, micro_batch: int) -> float:
    import datasets
    from trl.trainer.reward_config import RewardConfig
    from trl.trainer.reward_trainer import RewardTrainer

    pairs = [pair for step in steps_of(len(rows), batch, 1, seed=0) for n in step for pair in as_pairs(rows[n])]
    settings = RewardConfig(
        str(scratch),
        num_train_epochs=1,
        learning_rate=_RATE,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=round(batch * len(pairs) / len(rows) / micro_batch),
        train_sampling_strategy="sequential",
        max_length=None,
        model_init_kwargs={"dtype": "float32"},
        bf16=torch.cuda.is_available(),
        gradient_checkpointing=False,
        save_strategy="no",
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = RewardTrainer(model, settings, train_dataset=datasets.Dataset.from_list(pairs))
    return float(trainer.train().metrics["train_runtime"])


def measure(contender: str, options: argparse.Namespace) -> str:
    work, on_gpu = WORKLOADS[options.workload], torch.cuda.is_available()
    rows = rows_of(work, options)
    ends: list[float] = []
    device = "cuda" if on_gpu else "cpu"
    model = write_checkpoint("small", options.tiny, device) if isinstance(work, Made) else checkpoint("bt")

    def note_step(*_: object) -> None:
        # Only the two ends that are timed wait for the device, since a real run does not.
        if on_gpu and len(ends) + 1 in (work.untimed_steps, -(-len(rows) // work.batch)):
            torch.cuda.synchronize()
        ends.append(time.perf_counter())

    register_optimizer_step_post_hook(note_step)
    with tempfile.TemporaryDirectory() as scratch:
        job = model, rows, work.batch, Path(scratch)
        seconds = ours(*job) if contender == "ours" else trl(*job, int(contender))
    pairs = sum(len(row.preferences()) for row in rows) - work.untimed_steps * work.batch
    if work.untimed_steps:
        seconds = ends[-1] - ends[work.untimed_steps - 1]
    peak = torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    name = "rewardtrain" if contender == "ours" else f"TRL, micro-batch {contender}"
    target = f" (target on an H100: {work.target})" if isinstance(work, Made) and contender == "ours" else ""
    return (
        f"{name}: {pairs} pairs in {seconds:.1f} s, {pairs / seconds:.2f} a second{target}, peak {peak / 1e6:,.0f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("--data", type=Path, help="for pairs and groups, the folder that docs/data.md describes")
    parser.add_argument("--workload", choices=WORKLOADS, default="pairs")
    parser.add_argument("--rows", type=int, help="default: 32, or for short and long, 512")
    parser.add_argument("--skip", type=int, default=0, help="start this many rows in")
    parser.add_argument("--contenders", nargs="+", help="ours, or TRL's micro-batch size; default: all that suit")
    parser.add_argument("--tiny", action="store_true", help="for short and long: a tiny model, to try the benchmark")
    options = parser.parse_args()
    work = WORKLOADS[options.workload]
    if isinstance(work, Real) and not options.data:
        parser.error(f"--workload {options.workload} needs --data")
    if (options.rows or work.rows) <= work.untimed_steps * work.batch:
        parser.error(f"--rows: the first {work.untimed_steps * work.batch} are not timed")
    contenders = options.contenders or ["ours", *work.micro_batches]
    if len(contenders) == 1:
        print(measure(contenders[0], options))
        return
    for contender in contenders:
        command = [sys.executable, "-m", "benchmarks.training", *sys.argv[1:], "--contenders", contender]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        print(f"{contender}: failed" if done.returncode else done.stdout.splitlines()[-1], flush=True)


if __name__ == "__main__":
    main()
