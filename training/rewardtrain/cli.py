"""The `rewardtrain` command. What is slow to import waits until it is needed, so --help and errors are quick."""

import argparse
import atexit
import json
import os
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rewardserve.config import EngineOptions, FileOptions, ModelOptions, ScoreOptions, read_toml, validated
from rewardserve.console.connect import add_reward_flags, connect
from rewardserve.console.flags import Once, add_flags, renamed_columns, settings_from
from rewardserve.console.process import command
from rewardserve.errors import SetupError
from rewardtrain.settings import ONLY_FOR, AuditSettings, CalibrationSettings, EvalSettings, Settings, TrainedKind

_KINDS: dict[TrainedKind, str] = {
    "bt": "train a Bradley-Terry model on pairs, rankings or ratings",
    "orm": "train an outcome model on completions that are right or wrong",
    "prm": "train a process model on labelled steps",
}
_OVER_THRESHOLD = 3
"""An exit status. 1 is for an error, and 2 for a wrong flag."""


def main() -> None:
    flags = vars(_parser().parse_args())
    with command("rewardtrain"):
        if not (find_spec("datasets") and find_spec("matplotlib")):
            raise SetupError('it needs the train extra: in a clone, pip install ".[train]"')
        run = flags.pop("run")
        run(flags)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rewardtrain", description="Train, evaluate and audit reward models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, purpose: str, usage: str, run: Callable[[dict[str, Any]], None]) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=purpose, description=purpose, usage=f"%(prog)s {usage} [options]")
        subparser.set_defaults(run=run)
        return subparser

    for kind, purpose in _KINDS.items():
        training = add(kind, purpose, "--model BASE --data FILE_OR_HUB_ID --output DIR", partial(_train, kind))
        training.add_argument("--recipe", type=Path, help="a TOML file of these settings; flags beat it")
        add_flags(training, "settings", Settings, without=_only_for_other_kinds(kind))

    where = "(--model MODEL | --url URL)"
    evaluation = add("eval", "measure a reward against labelled data", f"{where} --data FILE_OR_HUB_ID", _evaluate)
    add_flags(evaluation, "data and output", EvalSettings)
    add_reward_flags(evaluation, several=True)

    auditing = add("audit", "try known exploits on a reward", f"{where} --data FILE_OR_HUB_ID", _audit)
    add_flags(auditing, "data and output", AuditSettings)
    add_reward_flags(auditing)

    calibration = add(
        "calibrate", "fit and store a checkpoint's scale", "--model DIR --data FILE_OR_HUB_ID", _calibrate
    )
    calibration.add_argument("--model", action=Once, required=True, help="the checkpoint's folder")
    add_flags(calibration, "data and output", CalibrationSettings)
    add_flags(calibration, "scoring", ScoreOptions, without={"on_error", "normalize", "details"})
    add_flags(calibration, "how it runs", EngineOptions)
    add_flags(calibration, "how the checkpoint is read", ModelOptions, without={"standardize"})

    reporting = add("report", "show a server's record of rollouts as one page", "FOLDER --output FILE", _report)
    reporting.add_argument("folder", type=Path, metavar="FOLDER", help="as given to rewardserve serve --record")
    reporting.add_argument("--output", type=Path, required=True, metavar="FILE", help="the HTML file to write")

    comparison = add("winrate", "compare two systems' answers", f"FIRST SECOND {where}", _winrate)
    comparison.add_argument("files", nargs=2, type=Path, metavar="FILE", help="rows of prompt and completion")
    comparison.add_argument("--json", action="store_true", help="print JSON, and not a table")
    add_flags(comparison, "the files", FileOptions)
    add_reward_flags(comparison)
    return parser


def _only_for_other_kinds(kind: TrainedKind) -> set[str]:
    settings: set[str] = set()
    for other, names in ONLY_FOR.items():
        if other != kind:
            settings.update(names)
    return settings


def _train(kind: TrainedKind, flags: dict[str, Any]) -> None:
    recipe_file = flags.pop("recipe")
    recipe = read_toml(recipe_file) if recipe_file else {}
    settings = validated(Settings, recipe | flags, "settings")
    from rewardtrain.run import train

    _trainer = train(kind, settings)  # Held until the exit: freeing gloo's group can deadlock.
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
    settings = settings_from(EvalSettings, flags)
    from rewardtrain.data import read_groups
    from rewardtrain.evaluation import compare, evaluate, show

    rows = read_groups(settings)
    results = []
    for model in flags["model"] or [None]:  # In turn, so that each has all the memory.
        with connect(flags | {"model": model}) as (client, options):
            results.append(evaluate(rows, client, options, settings))
    reports = compare(results)
    if settings.json_output:
        shown = reports if len(reports) > 1 else reports[0]
        print(json.dumps(shown, indent=2))
    else:
        print("\n\n".join(map(show.as_text, reports)))
    if settings.plots:
        show.plot(reports, settings.plots)


def _audit(flags: dict[str, Any]) -> None:
    settings = settings_from(AuditSettings, flags)
    from rewardtrain.audit import audit, over_threshold, show
    from rewardtrain.data import check_readable

    check_readable(settings)
    with connect(flags) as (client, options):
        report = audit(client, options, settings)
    _print_report(report, settings.json_output, show.as_text)
    if settings.plots:
        show.plot(report, settings.plots)
    reasons = over_threshold(report, settings)
    if reasons:
        print("rewardtrain: the audit has failed", *reasons, sep="\n  ", file=sys.stderr)
        sys.exit(_OVER_THRESHOLD)


def _calibrate(flags: dict[str, Any]) -> None:
    settings = settings_from(CalibrationSettings, flags)
    folder = Path(flags["model"]).expanduser()
    if not folder.is_dir():
        raise SetupError(f"{folder} is no folder, and the scale is stored in one; download a hub model into your own")
    from rewardserve.model.formats import read_checkpoint
    from rewardtrain.calibration import calibrate
    from rewardtrain.data import check_readable
    from rewardtrain.evaluation import show

    check_readable(settings)
    folder = folder.resolve()  # A link may be moved to newer weights meanwhile.
    weights = read_checkpoint(str(folder), settings_from(ModelOptions, flags)).weights_fingerprint
    raw_scoring = flags | {"model": str(folder), "url": None, "config": None, "standardize": False}
    with connect(raw_scoring) as (client, options):
        report = calibrate(folder, weights, client, options, settings)
    _print_report(report, settings.json_output, show.as_text)


def _report(flags: dict[str, Any]) -> None:
    from rewardtrain.report import write_report

    write_report(flags["folder"], flags["output"])


def _winrate(flags: dict[str, Any]) -> None:
    from rewardtrain.evaluation import show, winrate

    first, second = flags["files"]
    matches = winrate.read_matches(first, second, renamed_columns(flags))
    with connect(flags) as (client, options):
        report = winrate.winrate(matches, client, options)
    _print_report(report, flags["json"], show.as_text)


def _print_report(report: dict[str, Any], as_json: bool, as_text: Callable[[dict[str, Any]], str]) -> None:
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print(as_text(report))
