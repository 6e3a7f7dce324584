"""Labelled data of any known shape, as one kind of row."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from pydantic import ValidationError

from rewardserve.data.tables import Record, check_renamed, keyed, read_table
from rewardserve.errors import SetupError, describe
from rewardtrain.data.rows import Row
from rewardtrain.data.shapes import COLUMNS, FURTHER_COLUMNS, to_row
from rewardtrain.settings import DataSettings

_FILE_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")
_MOST_NAMED = 5


def read_rows(source: str, settings: DataSettings) -> list[Row]:
    """Bad rows stop the work before it starts, and are named by line."""
    check_renamed(settings.columns, COLUMNS | FURTHER_COLUMNS)
    rows = []
    problems: dict[str, list[int]] = defaultdict(list)
    for line, values, problem in islice(_records(source, settings), settings.max_rows):
        try:
            if problem:
                raise ValueError(problem)
            rows.append(to_row(keyed(values, settings.columns), line))
        except ValidationError as error:
            problems[describe(error.errors(), most=2)].append(line)
        except (ValueError, LookupError, TypeError, AttributeError) as error:  # From a row of the wrong build.
            problems[f"{'it lacks ' * isinstance(error, KeyError)}{error}"].append(line)
        if sum(map(len, problems.values())) == _MOST_NAMED:
            break
    if problems or not rows:
        named = (f"{source} line {', '.join(map(str, lines))}: {problem}" for problem, lines in problems.items())
        raise SetupError("\n".join(named) or f"{source} has no rows")
    return rows


def is_held_out(row: Row, share: float) -> bool:
    """By its question alone, so that the split is the same in every run and across files."""
    return int.from_bytes(hashlib.sha256(ascii(row.question).encode()).digest()[:8]) < share * 2**64


def _records(source: str, settings: DataSettings) -> Iterator[Record]:
    if (path := Path(source).expanduser()).is_file() or path.suffix.lower() in _FILE_SUFFIXES:
        # datasets would force one schema on all rows, and lose their line numbers.
        return read_table(path, COLUMNS, settings.columns)
    import datasets  # Late, since it is slow to import.

    try:
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            loaded = datasets.load_from_disk(path)
        else:
            loaded = datasets.load_dataset(source, settings.data_config)
    except Exception as error:  # It fails with errors of many libraries' types.
        raise SetupError(f"{source} is no file, and `datasets` cannot load it: {error}") from None
    if isinstance(loaded, dict):
        split = settings.split or (next(iter(loaded)) if len(loaded) == 1 else settings.usual_split)
        if split not in loaded:
            raise SetupError(f"{source} has the splits {', '.join(loaded)}; choose one with --split")
        loaded = loaded[split]
    return (Record(number, row) for number, row in enumerate(loaded, start=1))
