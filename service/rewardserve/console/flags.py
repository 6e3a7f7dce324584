"""Flags are made from a settings model, so that each option is declared once."""

import argparse
from collections.abc import Collection
from typing import Any

from pydantic import BaseModel

from rewardserve.config import FileOptions, validated


class Once(argparse.Action):
    """For a flag that looks as if it could be repeated. argparse would keep the last, and say nothing."""

    def __call__(self, parser: argparse.ArgumentParser, given: Any, value: Any, flag: str | None = None) -> None:
        if getattr(given, self.dest, None) is not None:
            parser.error(f"give {flag} only once")
        setattr(given, self.dest, value)


def add_flags(
    parser: argparse.ArgumentParser, title: str, model: type[BaseModel], without: Collection[str] = ()
) -> None:
    """Values stay strings for the model to check. A flag that was not given is left out of the result."""
    group = parser.add_argument_group(title)
    schemas = model.model_json_schema()["properties"]
    for own_name, field in model.model_fields.items():
        if (name := field.alias or own_name) in without:
            continue
        flag, text = "--" + name.replace("_", "-"), (field.description or "").replace("%", "%%")
        if field.annotation is bool:
            group.add_argument(flag, action="store_true", default=argparse.SUPPRESS, help=text)
            continue
        if not field.is_required() and field.get_default(call_default_factory=True) not in (None, {}, ()):
            text += f" Default: {field.default}."
        schema = schemas[name].get("anyOf", [schemas[name]])[0]
        if schema.get("type") == "boolean":
            group.add_argument(flag, nargs="?", const=True, metavar="true|false", default=argparse.SUPPRESS, help=text)
            continue
        choices = schema.get("enum")
        metavar = "|".join(map(str, choices)) if choices else name.split("_")[-1].upper()
        parse = _with_escapes if name.startswith(("step_", "system", "ending")) else str
        action = Once if name in ("model", "data", "validation_data") else "store"
        group.add_argument(flag, action=action, type=parse, metavar=metavar, default=argparse.SUPPRESS, help=text)


def settings_from[M: BaseModel](model: type[M], flags: dict[str, Any]) -> M:
    """From those of the flags that are its fields."""
    own = {field.alias or name for name, field in model.model_fields.items()}
    return validated(model, {name: flags[name] for name in own & flags.keys()}, "a flag")


def renamed_columns(flags: dict[str, Any]) -> dict[str, str]:
    return settings_from(FileOptions, flags).columns


def _with_escapes(text: str) -> str:
    r"""A shell passes '\n' on as two characters, and the user means a newline."""
    return text.replace("\\n", "\n")
