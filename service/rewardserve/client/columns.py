"""What the trainers' adapters share: a row's columns as metadata, and a reply's parts."""

from collections.abc import Mapping
from typing import Any

from rewardserve.client.results import Result
from rewardserve.client.transport import as_json


def as_metadata(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Those that JSON can hold. An image, say, is left out."""
    return {name: value for name, value in columns.items() if isinstance(value, str | int | float) or _is_json(value)}


def _is_json(value: Any) -> bool:
    try:
        as_json(value)
    except (TypeError, ValueError, RecursionError):
        return False
    return True


def needs_details(result: Result) -> bool:
    """They hold the parts. A model that scores steps or tokens has no parts, and long details."""
    return result.kind not in ("orm", "prm", "value")
