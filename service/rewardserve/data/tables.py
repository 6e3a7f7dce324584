"""Rows from the files that people have: JSON Lines, JSON, CSV and Parquet. They are read as they are needed."""

import csv
import gzip
import json
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from rewardserve.data.messages import decoded
from rewardserve.errors import SetupError

_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 20
_NOT_SPACING = re.compile(r"\S")
# In a CSV file these hold JSON. A prompt or a completion that looks like JSON is text, unless it is messages.
_STRUCTURED = {"completions", "labels", "scores", "steps", "tools", "chat_template_kwargs", "conversations"}
_STRUCTURED |= {"ratings", "ranks", "pairs", "correct"}
_MESSAGES = re.compile(r'\s*\[\s*\{.*"role"\s*:', re.DOTALL)
_TURNS = re.compile(r'\s*\[?\s*\{\s*"(from|value|role|content)"\s*:')
# In any other column that is read, messages as pandas writes them would pass for what someone said.
_NEVER_SAID = {"messages", "metadata", "reference"}
_PRINTED_MESSAGES = re.compile(r"\[\{'(role|content|from|value)': .*\}\]", re.DOTALL)

Renamed = Mapping[str, str]
"""For our name of a column, the file's. With none, the file's column of our name is left out."""
_NONE: Renamed = {}


class Record(NamedTuple):
    line: int
    """In a JSON array or a Parquet file, the row's number."""
    values: dict[str, Any]
    problem: str | None = None
    raw: dict[str, Any] | None = None
    """Where `values` undo what the format did to the row: the row as the file has it."""

    @property
    def stored(self) -> dict[str, Any]:
        return self.raw or self.values


@lru_cache(1024)
def column_key(name: str) -> str:
    """Columns are matched whatever their case and spacing."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def check_renamed(renamed: Renamed, ours: Collection[str]) -> None:
    """A misspelt name of ours would otherwise leave its column unread."""
    for name in renamed:
        if column_key(name) not in ours:
            raise SetupError(f"--columns: there is no {name!r}; ours are {', '.join(sorted(ours))}")


def keyed(values: dict[str, Any], renamed: Renamed = _NONE) -> dict[str, Any]:
    """By `column_key`, and by our names. A name that is spelt just so wins over its other spellings."""
    row = {column_key(name): value for name, value in values.items()}
    row |= {name: values[name] for name in row.keys() & values.keys()}
    for theirs in renamed.values():
        if theirs and column_key(theirs) not in row:
            raise ValueError(f"it lacks the column {theirs!r}")
    row |= {column_key(ours): row[column_key(theirs)] for ours, theirs in renamed.items() if theirs}
    for ours, theirs in renamed.items():
        if not theirs:
            row.pop(column_key(ours), None)
    return row


def read_table(path: Path, known: Collection[str], renamed: Renamed = _NONE) -> Iterator[Record]:
    """A CSV file's header is its first row with the most of the `known` and the renamed columns."""
    ours = {column_key(theirs): column_key(name) for name, theirs in renamed.items() if theirs}
    structured = _STRUCTURED | {theirs for theirs, name in ours.items() if name in _STRUCTURED}
    try:
        if path.suffix.lower() == ".parquet":
            yield from _parquet(path)
            return
        zipped = path.suffix.lower() == ".gz"
        open_file = gzip.open if zipped else open
        with open_file(path, "rt", encoding="utf-8-sig", newline="") as file:
            unzipped = path.with_suffix("") if zipped else path
            if unzipped.suffix.lower() in (".csv", ".tsv"):
                yield from _delimited(file, {*known, *ours}, structured)
            else:
                yield from _json(file)
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (OSError, EOFError, ValueError, RecursionError, csv.Error, zlib.error) as error:
        raise SetupError(f"cannot read {path}: {error}") from None


def _json(file: TextIO) -> Iterator[Record]:
    first = next((line.strip() for line in file if line.strip()), "")
    file.seek(0)
    if first.startswith("[") or first == "{":  # An array, or objects that are spread over lines.
        return (_record(number, row) for number, row in enumerate(_documents(file.read()), start=1))
    return (_parsed(number, line) for number, line in enumerate(file, start=1) if line.strip())


def _documents(text: str) -> Iterator[Any]:
    decoder = json.JSONDecoder()
    place = 0
    while start := _NOT_SPACING.search(text, place):
        document, place = decoder.raw_decode(text, start.start())
        if isinstance(document, list):
            yield from document
        else:
            yield document


def _parsed(number: int, line: str) -> Record:
    try:
        return _record(number, json.loads(line))
    except (ValueError, RecursionError) as error:
        return Record(number, {}, f"it is not one JSON object ({getattr(error, 'msg', type(error).__name__)})")


def _record(number: int, row: Any) -> Record:
    if not isinstance(row, dict):
        return Record(number, {}, "it is not a JSON object")
    return Record(number, row)


def _delimited(file: TextIO, known: set[str], structured: set[str]) -> Iterator[Record]:
    csv.field_size_limit(2**30)
    top = list(islice(file, _LINES_ABOVE_HEADER))
    above, delimiter = _find_header(top, known)
    # Spaces after a delimiter are text, unless the header has one after each.
    spaced = top[above].count(f"{delimiter} ") == top[above].count(delimiter) > 0
    file.seek(0)
    rows = csv.reader(islice(file, above, None), delimiter=delimiter, strict=True, skipinitialspace=spaced)
    header = [name.strip() for name in next(rows)]
    keys = [key for key in map(column_key, header) if key]
    if len(set(keys)) < len(keys):
        raise ValueError("two columns have the same name")
    line = above + rows.line_num + 1
    for cells in rows:
        if any(map(str.strip, cells[len(header) :])):
            yield Record(line, {}, f"it has {len(cells)} cells under {len(header)} columns; put its text in quotes")
        elif any(map(str.strip, cells)) and [cell.strip() for cell in cells] != header:
            yield _with_turns(line, dict(_cells(header, cells, structured)), known)
        line = above + rows.line_num + 1


def _find_header(lines: list[str], known: set[str]) -> tuple[int, str]:
    """How many lines stand above the header, and its delimiter."""
    candidates = []
    for above, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            names = next(csv.reader([line], delimiter=delimiter), [])
            matches = sum(column_key(name) in known for name in names)
            if matches:
                candidates.append((matches, -above, delimiter))  # Of equals, the earliest line wins.
    if not candidates:
        raise ValueError(f"no header has any of the columns {', '.join(sorted(known)[:12])}")
    _, negated_above, delimiter = max(candidates)
    return -negated_above, delimiter


def _cells(header: list[str], cells: list[str], structured: set[str]) -> Iterable[tuple[str, Any]]:
    for n, (name, cell) in enumerate(zip(header, cells, strict=False), start=1):
        value: Any = cell
        if column_key(name) in structured or _MESSAGES.match(cell):
            with suppress(ValueError):
                value = json.loads(cell or "null")
        if name or cell:
            yield name or f"column {n}", value


def _with_turns(line: int, raw: dict[str, Any], known: set[str]) -> Record:
    """Reads the cells that hold one message, or ShareGPT's turns."""
    values = dict(raw)
    for name, cell in raw.items():
        if not isinstance(cell, str):
            continue
        if _PRINTED_MESSAGES.fullmatch(cell) and column_key(name) in known - _NEVER_SAID:
            advice = "save them as JSON, or the file as Parquet"
            return Record(line, raw, f"{name}: its messages are as Python prints them; {advice}")
        if _TURNS.match(cell):
            turns = decoded(cell)
            if _are_turns(turns):
                values[name] = turns
    return Record(line, values, raw=raw)


def _are_turns(cell: Any) -> bool:
    turns = cell if isinstance(cell, list) else [cell]
    return all(
        isinstance(turn, dict) and (turn.keys() == {"from", "value"} or turn.get("role") == "assistant")
        for turn in turns
    )


def _parquet(path: Path) -> Iterator[Record]:
    try:
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise SetupError("reading Parquet needs pyarrow, which the train extra installs") from None
    return read_arrow(ParquetFile(path).iter_batches(1024))


def read_arrow(batches: Iterable[Any]) -> Iterator[Record]:
    from rewardserve.data.arrow import arrow_rows  # Late, since pyarrow is an extra.

    return (Record(number, row, raw=raw) for number, (row, raw) in enumerate(arrow_rows(batches), start=1))
