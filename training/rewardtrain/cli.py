"""The `rewardtrain` command. What is slow to import waits until it is needed, so --help and errors are quick."""

import argparse
import atexit
import json
import os
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rewardserve.commands.connect import add_reward_flags, connect
from rewardserve.commands.flags import add_flags, renamed_columns
from rewardserve.commands.process import command
from rewardserve.config import FileOptions, read_toml, validated
from rewardserve.errors import SetupError
from rewardtrain.settings import ONLY_FOR, EvalSettings, Settings, TrainedKind

_KINDS: dict[TrainedKind, str] = {
    "bt": "train a Bradley-Terry model on pairs, rankings or ratings",
    "orm": "train an outcome model on completions that are right or wrong",
    "prm": "train a process model on labelled steps",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="rewardtrain", description="Train and evaluate reward models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, purpose: str, usage: str, run: object) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=purpose, description=purpose, usage=f"%(prog)s {usage} [options]")
        added.set_defaults(run=run)
        return added

    for kind, purpose in _KINDS.items():
        training = add(kind, purpose, "--model BASE --data FILE_OR_HUB_ID --output DIR", partial(_train, kind))
        training.add_argument("--recipe", type=Path, help="a TOML file of these settings; flags beat it")
        others = {name for other, names in ONLY_FOR.items() if other != kind for name in names}
        add_flags(training, "settings", Settings, without=others)

    where = "(--model MODEL | --url URL)"
    evaluation = add("eval", "measure a reward against labelled data", f"{where} --data FILE_OR_HUB_ID", _evaluate)
    add_flags(evaluation, "data and output", EvalSettings)
    add_reward_flags(evaluation, several=True)

    comparison = add("winrate", "compare two systems' answers", f"FIRST SECOND {where}", _winrate)
    comparison.add_argument("files", nargs=2, type=Path, metavar="FILE", help="rows of prompt and completion")
    comparison.add_argument("--json", action="store_true", help="print JSON, and not a table")
    add_flags(comparison, "the files", FileOptions)
    add_reward_flags(comparison)

    flags = vars(parser.parse_args())
    with command("rewardtrain"):
        if not (find_spec("datasets") and find_spec("matplotlib")):
            raise SetupError('it needs the train extra: in a clone, pip install ".[train]"')
        flags.pop("run")(flags)


def _train(kind: TrainedKind, flags: dict[str, Any]) -> None:
    recipe = flags.pop("recipe")
    settings = validated(Settings, (read_toml(recipe) if recipe else {}) | flags, "settings")
    from rewardtrain.run import train

    _kept = train(kind, settings)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        _exit_without_shutdown()


def _exit_without_shutdown() -> None:
    """gloo's threads can outlive their group, and abort the process if they free a tensor as Python shuts down.

    torchrun would then stop the process that is still saving. A barrier only makes that rarer.
    """
    atexit._run_exitfuncs()  # Trackers send their last figures there.
    sys.stdout.flush()
    os._exit(0)


def _evaluate(flags: dict[str, Any]) -> None:
    own = {field.alias or name for name, field in EvalSettings.model_fields.items()}
    settings = validated(EvalSettings, {name: flags[name] for name in own & flags.keys()}, "settings")
    from rewardtrain.data import read_rows
    from rewardtrain.data.groups import grouped
    from rewardtrain.evaluation import compare, evaluate, show

    rows = grouped(
        [row for row in read_rows(settings.data, settings) if not settings.held_out or row.place < settings.held_out]
    )
    if not rows:
        raise SetupError(f"--held-out {settings.held_out} leaves none of the rows of {settings.data}")
    results = []
    for model in flags["model"] or [None]:  # In turn, so that each has all the memory.
        with connect(flags | {"model": model}) as (client, options):
            results.append(evaluate(rows, client, options, settings))
    reports = compare(results)
    if settings.json_output:
        print(json.dumps(reports if len(reports) > 1 else reports[0], indent=2))
    else:
        print("\n\n".join(map(show.as_text, reports)))
    if settings.plots:
        show.plot(reports, settings.plots)


def _winrate(flags: dict[str, Any]) -> None:
    from rewardtrain.evaluation import show, winrate

    first, second = flags["files"]
    matches = winrate.read_matches(first, second, renamed_columns(flags))
    with connect(flags) as (client, options):
        report = winrate.winrate(matches, client, options)
    print(json.dumps(report, indent=2) if flags["json"] else show.as_text(report))
