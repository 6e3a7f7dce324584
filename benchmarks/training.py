"""rewardtrain beside TRL's RewardTrainer: the same start, rows, order and settings, each in a process of its own."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.models import checkpoint
from rewardserve.data.sample import as_turns
from rewardtrain.data import is_held_out, read_rows
from rewardtrain.data.rows import Row
from rewardtrain.plan import steps_of
from rewardtrain.settings import DataSettings, Settings

_FILES = {"pairs": "hh-rlhf/harmless_base_test.jsonl", "groups": "qa-feedback/dev_feedback.jsonl"}
_HELD_OUT, _MAX_CHARACTERS = 0.1, {"pairs": 3000, "groups": 4500}
_BATCH, _RATE = 8, 5e-5


def rows_of(options: argparse.Namespace) -> list[Row]:
    """Short enough that neither side drops any."""
    rows = read_rows(str(options.data / _FILES[options.workload]), DataSettings(data=""))
    usable = [
        row
        for row in rows
        if row.preferences()
        and not is_held_out(row, _HELD_OUT)
        and len({str(each) for each in row.completions}) == len(row.completions)
        and max(len(f"{row.prompt}{each}") for each in row.completions) < _MAX_CHARACTERS[options.workload]
    ]
    return usable[options.skip : options.skip + options.rows]


def as_pairs(row: Row) -> list[dict[str, Any]]:
    sides = [as_turns(each, "assistant") for each in row.completions if isinstance(each, str | list)]
    return [
        {"prompt": as_turns(row.prompt, "user"), "chosen": sides[a], "rejected": sides[b]} for a, b in row.preferences()
    ]


def ours(rows: list[Row], output: Path, scratch: Path) -> float:
    from rewardtrain.run import train

    lines = (row.model_dump(include={"prompt", "completions", "pairs"}, exclude_none=True) for row in rows)
    (data := scratch / "rows.jsonl").write_text("\n".join(map(json.dumps, lines)))
    common: dict[str, Any] = {"batch_size": _BATCH, "lr": _RATE, "warmup": 0, "validation": 0, "cpu": True}
    train("bt", Settings(model=checkpoint("bt"), data=str(data), output=output, **common))
    return float(json.loads((output / "log.json").read_text())[-1]["train_runtime"])


def trl(rows: list[Row], output: Path, micro_batch: int) -> float:
    import datasets
    from trl.trainer.reward_config import RewardConfig
    from trl.trainer.reward_trainer import RewardTrainer

    pairs = [pair for step in steps_of(rows, _BATCH, 1, seed=0) for row in step for pair in as_pairs(row)]
    settings = RewardConfig(
        str(output),
        num_train_epochs=1,
        learning_rate=_RATE,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=round(_BATCH * len(pairs) / len(rows) / micro_batch),
        train_sampling_strategy="sequential",
        max_length=None,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        use_cpu=True,
    )
    trainer = RewardTrainer(checkpoint("bt"), settings, train_dataset=datasets.Dataset.from_list(pairs))
    seconds = float(trainer.train().metrics["train_runtime"])
    trainer.save_model()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that docs/data.md describes")
    parser.add_argument("--workload", choices=_FILES, default="pairs")
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--skip", type=int, default=0, help="start this many rows in")
    parser.add_argument("--contenders", nargs="+", default=["ours", "1", "2", "8"], help="or TRL's micro-batch size")
    parser.add_argument("--keep", type=Path, help="a folder for the checkpoints, to evaluate with --held-out 0.1")
    options = parser.parse_args()
    if len(options.contenders) > 1:
        for contender in options.contenders:
            command = [sys.executable, "-m", "benchmarks.training", *sys.argv[1:], "--contenders", contender]
            print(
                subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()[-1],
                flush=True,
            )
        return
    [contender], rows = options.contenders, rows_of(options)
    with tempfile.TemporaryDirectory() as scratch:
        output = (options.keep or Path(scratch)) / contender
        seconds = ours(rows, output, Path(scratch)) if contender == "ours" else trl(rows, output, int(contender))
    name = "rewardtrain" if contender == "ours" else f"TRL, micro-batch {contender}"
    pairs, peak = sum(len(row.preferences()) for row in rows), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{name}: {pairs} pairs in {seconds:.1f} s, {pairs / seconds:.2f} a second, peak {peak * 1024 / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
