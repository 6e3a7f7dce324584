"""Arrow's rows, as they were before one schema was forced on them all."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyarrow

Restore = Callable[[Any], Any]


def arrow_rows(batches: Iterable[Any]) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Each row as it was meant, and as it is stored."""
    for batch in batches:
        restorers = {field.name: _restorer(field.type) for field in batch.schema}
        for stored in batch.to_pylist():
            row = dict(stored)
            for name, cell in stored.items():
                if cell is not None:
                    row[name] = restorers[name](cell)
            yield row, stored


def _restorer(kind: Any) -> Restore:
    """For a value that is not null."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads
    if pyarrow.types.is_struct(kind):  # It has a null for each field that only other rows have.
        fields = {field.name: _restorer(field.type) for field in kind}
        return lambda struct: {name: fields[name](value) for name, value in struct.items() if value is not None}
    if pyarrow.types.is_map(kind):
        restore = _restorer(kind.item_type)
        return lambda pairs: {name: None if value is None else restore(value) for name, value in pairs}
    if isinstance(kind, pyarrow.ListType | pyarrow.LargeListType | pyarrow.FixedSizeListType):
        restore = _restorer(kind.value_type)
        return lambda entries: [None if entry is None else restore(entry) for entry in entries]
    return lambda value: value
