"""How a command that needs scores gets them: from a server at a URL, or from one of its own."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rewardserve.config import EngineOptions, ModelOptions, ScoreOptions, load_config
from rewardserve.console.flags import Once, add_flags, flag_for, settings_from
from rewardserve.errors import SetupError

if TYPE_CHECKING:
    from rewardserve.client import Client


def add_reward_flags(parser: argparse.ArgumentParser, several: bool = False) -> None:
    meaning = "a folder, a Hugging Face id or demo; with --url or --config, a reward's name"
    if several:
        parser.add_argument("--model", action="append", help=f"{meaning}; may be repeated")
    else:
        parser.add_argument("--model", action=Once, help=meaning)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--url", action=Once, help="a running server; its key comes from REWARDSERVE_API_KEY")
    where.add_argument("--config", action=Once, type=Path, help="a TOML file of rewards, to run here")
    add_flags(parser, "scoring", ScoreOptions, without={"on_error"})
    add_flags(parser, "a model that runs here", EngineOptions)
    add_flags(parser, "how its checkpoint is read", ModelOptions)


@contextmanager
def connect(flags: dict[str, Any]) -> Iterator[tuple["Client", dict[str, Any]]]:
    """Gives a client, and the options for its calls."""
    from rewardserve.client import Client
    from rewardserve.processes.private import private_server  # Late, so that --help need not wait.

    options = settings_from(ScoreOptions, flags).model_dump(exclude_unset=True)
    model = flags["model"]
    url = flags["url"]
    config_file = flags["config"]
    if not (model or url or config_file):
        raise SetupError("give --model, --url or --config")
    if url:
        _refuse_local_flags(flags)

    models_to_load = []
    if model and (url or config_file):  # Then --model is a reward's name.
        options["model"] = model
    elif model in ("demo-bt", "demo-orm", "demo-prm"):
        options["model"] = model
        models_to_load = ["demo"]
    elif model:
        models_to_load = [model]

    scorer = Client(url, deadline=60) if url else private_server(load_config(config_file, models_to_load, flags))
    with scorer as client:
        yield client, options


def _refuse_local_flags(flags: dict[str, Any]) -> None:
    for name in (*EngineOptions.model_fields, *ModelOptions.model_fields):
        if name in flags:
            raise SetupError(f"{flag_for(name)} is for a model that runs here, and not for --url")
