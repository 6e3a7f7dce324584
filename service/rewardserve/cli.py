"""The `rewardserve` command. What is slow to import waits until it is needed, so --help and errors are quick."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from rewardserve import __version__
from rewardserve.config import (
    ENV_PREFIX,
    ExportOptions,
    FileOptions,
    ModelOptions,
    RewardDefaults,
    ServerOptions,
    load_config,
)
from rewardserve.console.connect import add_reward_flags, connect
from rewardserve.console.flags import add_flags, renamed_columns, settings_from
from rewardserve.console.process import command


def main() -> None:
    parser = argparse.ArgumentParser(prog="rewardserve", description="Score model outputs with reward models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    serving = commands.add_parser(
        "serve",
        help="serve rewards over HTTP",
        usage="%(prog)s [NAME=]MODEL... [options]",
        epilog=f"Each option is also a variable: --max-length is {ENV_PREFIX}MAX_LENGTH.",
    )
    serving.set_defaults(run=_serve)
    serving.add_argument("models", nargs="*", metavar="[NAME=]MODEL", help="a folder, a Hugging Face id, or demo")
    serving.add_argument("--config", type=Path, default=os.environ.get(f"{ENV_PREFIX}CONFIG"), help="a TOML file")
    add_flags(serving, "server", ServerOptions)
    add_flags(serving, "defaults for every reward", RewardDefaults)
    add_flags(serving, "how checkpoints are read", ModelOptions)

    scoring = commands.add_parser(
        "score", help="score a file's rows", usage="%(prog)s FILE (--model MODEL | --url URL) [--output FILE] [options]"
    )
    scoring.set_defaults(run=_score)
    scoring.add_argument("file", type=Path, metavar="FILE", help="rows of prompts and completions, in any known shape")
    scoring.add_argument("--output", type=Path, help="a JSON Lines file, to write or to continue; default: stdout")
    add_flags(scoring, "the file", FileOptions)
    add_flags(scoring, "data to train on", ExportOptions)
    add_reward_flags(scoring)

    flags, more = parser.parse_known_args()  # Models may stand on both sides of an option.
    unknown = [word for word in more if word.startswith("-") or flags.run is not _serve]
    if unknown:
        parser.error(f"unknown option {unknown[0]}")
    with command("rewardserve"):
        flags.run(vars(flags) | {"more_models": more})


def _serve(flags: dict[str, Any]) -> None:
    config = load_config(flags["config"], flags["models"] + flags["more_models"], flags)
    if config.server.replicas:
        from rewardserve.cluster import serve
    else:
        from rewardserve.processes.serve import serve
    serve(config)


def _score(flags: dict[str, Any]) -> None:
    from rewardserve.commands.score import check_files, score_file

    source = flags["file"]
    output = flags["output"]
    renamed = renamed_columns(flags)
    wanted = settings_from(ExportOptions, flags)
    check_files(source, output, renamed, wanted)
    with connect(flags) as (client, options):
        bad_rows = score_file(source, output, renamed, client, options, wanted)
    sys.exit(1 if bad_rows else 0)
