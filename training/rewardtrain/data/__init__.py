"""Labelled data of any known shape, as one kind of row."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from rewardserve.data.columns import Values
from rewardserve.data.shapes import COLUMNS, FURTHER_COLUMNS, labelled_fields
from rewardserve.data.tables import Record, check_renamed, keyed, read_arrow, read_table
from rewardserve.errors import ROW_FAULTS, SetupError, describe_row_fault
from rewardtrain.data.groups import grouped
from rewardtrain.data.rows import Row
from rewardtrain.settings import DataSettings, MeasureSettings

_FILE_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet", ".gz")
_MOST_NAMED = 5
_ARROW_BATCH_ROWS = 1024


class Problem(NamedTuple):
    line: int
    cause: str


def read_rows(source: str, settings: DataSettings) -> list[Row]:
    parsed = (parse(record, settings) for record in read_records(source, settings))
    return list(checked(parsed, source))


def read_groups(settings: MeasureSettings) -> list[Row]:
    """A row for each prompt that is to be measured."""
    rows = read_rows(settings.data, settings)
    if settings.held_out:
        rows = [row for row in rows if row.place < settings.held_out]
    if not rows:
        raise SetupError(f"--held-out {settings.held_out} leaves none of the rows of {settings.data}")
    return grouped(rows)


def check_readable(settings: DataSettings) -> None:
    """Called first, so that no model is loaded for data that cannot be read."""
    if next(read_records(settings.data, settings), None) is None:
        raise SetupError(f"{settings.data} has no rows")


def read_records(source: str, settings: DataSettings, objectives: Sequence[str] = ()) -> Iterator[Record]:
    check_renamed(settings.columns, {*COLUMNS, *FURTHER_COLUMNS, "metadata", *objectives})
    path = Path(source).expanduser()
    if path.is_file() or path.suffix.lower() in _FILE_SUFFIXES:
        # datasets would force one schema on all rows, and lose their line numbers.
        return islice(read_table(path, COLUMNS, settings.columns), settings.max_rows)
    return islice(_from_datasets(source, settings), settings.max_rows)


def parse(record: Record, settings: DataSettings, objectives: Sequence[str] = ()) -> Row | Problem:
    if record.problem:
        return Problem(record.line, record.problem)
    try:
        return to_row(keyed(record.values, settings.columns), record.line, objectives)
    except ROW_FAULTS as error:
        return Problem(record.line, describe_row_fault(error, most=2))


def to_row(values: Values, line: int, objectives: Sequence[str] = ()) -> Row:
    row = Row.model_validate(labelled_fields(values, objectives) | {"line": line})
    if row.completions and not row.is_judged:
        raise ValueError("its completions have no labels, ratings, scores, ranks, pairs or correct")
    return row


def checked[T](rows: Iterable[T | Problem], source: str) -> Iterator[T]:
    """Bad rows stop the work before it starts, and are named by line."""
    problems: dict[str, list[int]] = defaultdict(list)
    is_empty = True
    for row in rows:
        is_empty = False
        if not isinstance(row, Problem):
            yield row
            continue
        problems[row.cause].append(row.line)
        if sum(map(len, problems.values())) == _MOST_NAMED:
            break
    if is_empty:
        raise SetupError(f"{source} has no rows")
    if problems:
        messages = []
        for cause, lines in problems.items():
            numbers = ", ".join(map(str, lines))
            messages.append(f"{source} line {numbers}: {cause}")
        raise SetupError("\n".join(messages))


def _from_datasets(source: str, settings: DataSettings) -> Iterator[Record]:
    import datasets  # Late, since it is slow to import.

    path = Path(source).expanduser()
    try:
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            loaded = datasets.load_from_disk(path)
        else:
            loaded = datasets.load_dataset(source, settings.data_config)
    except Exception as error:  # It fails with errors of many libraries' types.
        raise SetupError(f"{source} is no file, and `datasets` cannot load it: {error}") from None
    if isinstance(loaded, dict):
        loaded = loaded[_choose_split(source, list(loaded), settings)]
    return read_arrow(loaded.with_format("arrow").iter(_ARROW_BATCH_ROWS))


def _choose_split(source: str, splits: list[str], settings: DataSettings) -> str:
    if not settings.split and len(splits) == 1:
        return splits[0]
    split = settings.split or settings.usual_split
    if split not in splits:
        raise SetupError(f"{source} has the splits {', '.join(splits)}; choose one with --split")
    return split
