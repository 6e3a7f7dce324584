"""Flags are made from a settings model, so that each option is declared once."""

import argparse
from collections.abc import Collection
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from rewardserve.config import FileOptions, validated


class Once(argparse.Action):
    """For a flag that looks as if it could be repeated. argparse would keep the last, and say nothing."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, value: Any, flag: str | None = None) -> None:
        if getattr(namespace, self.dest, None) is not None:
            parser.error(f"give {flag} only once")
        setattr(namespace, self.dest, value)


def add_flags(
    parser: argparse.ArgumentParser, title: str, model: type[BaseModel], without: Collection[str] = ()
) -> None:
    """Values stay strings for the model to check. A flag that was not given is left out of the result."""
    group = parser.add_argument_group(title)
    schemas = model.model_json_schema()["properties"]
    for field_name, field in model.model_fields.items():
        name = field.alias or field_name
        if name not in without:
            options = _argparse_options(name, field, schemas[name])
            group.add_argument(flag_for(name), default=argparse.SUPPRESS, help=_help_text(field), **options)


def flag_for(name: str) -> str:
    return "--" + name.replace("_", "-")


def settings_from[M: BaseModel](model: type[M], flags: dict[str, Any]) -> M:
    """From those of the flags that are its fields."""
    field_names = {field.alias or name for name, field in model.model_fields.items()}
    values = {name: flags[name] for name in field_names & flags.keys()}
    return validated(model, values, "a flag")


def renamed_columns(flags: dict[str, Any]) -> dict[str, str]:
    return settings_from(FileOptions, flags).columns


def _help_text(field: FieldInfo) -> str:
    text = (field.description or "").replace("%", "%%")  # argparse reads it as a format string.
    if field.annotation is bool or field.is_required():
        return text
    if field.get_default(call_default_factory=True) in (None, {}, ()):
        return text
    return f"{text} Default: {field.default}."


def _argparse_options(name: str, field: FieldInfo, schema: dict[str, Any]) -> dict[str, Any]:
    if field.annotation is bool:
        return {"action": "store_true"}
    if "anyOf" in schema:  # A union is shown as its first type.
        schema = schema["anyOf"][0]
    if schema.get("type") == "boolean":
        return {"nargs": "?", "const": True, "metavar": "true|false"}
    choices = schema.get("enum")
    metavar = "|".join(map(str, choices)) if choices else name.split("_")[-1].upper()
    parse = _with_escapes if name.startswith(("step_", "system", "ending")) else str
    action = Once if name in ("model", "data", "validation_data") else "store"
    return {"action": action, "type": parse, "metavar": metavar}


def _with_escapes(text: str) -> str:
    r"""A shell passes '\n' on as two characters, and the user means a newline."""
    return text.replace("\\n", "\n")
