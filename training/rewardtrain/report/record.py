"""A server's record, read once. Only its numbers are held, and a rollout's text is fetched when it is shown."""

import math
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from rewardserve.data.item import Item
from rewardserve.data.sample import prompt_key
from rewardserve.errors import SetupError

_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_COLUMNS = ("time", "score", "length", "is_whole", "prompt", "version", "file", "offset")


@dataclass
class Rollouts:
    """One reward's, in the order of time. What one lacks is NaN."""

    time: NDArray[Any]
    score: NDArray[Any]
    length: NDArray[Any]
    is_whole: NDArray[Any]
    """Whether it was neither cut nor a failure."""
    prompt: NDArray[Any]
    """Equal for the rollouts of one prompt."""
    version: NDArray[Any]
    """Equal for those of one fingerprint."""
    file: NDArray[Any]
    offset: NDArray[Any]
    parts: dict[str, NDArray[Any]]


@dataclass
class _Collector:
    numbers: "array[float]" = field(default_factory=lambda: array("d"))
    """Row after row of `_COLUMNS`."""
    parts: "defaultdict[str, array[float]]" = field(default_factory=lambda: defaultdict(lambda: array("d")))
    """For each, a row's number and then its score."""

    def add(self, row: dict[str, Any], file: int, offset: int) -> None:
        """All of the row or, if it raises, none."""
        parts = [(name, float(score)) for name, score in (row.get("parts") or {}).items()]
        numbers = [
            datetime.fromisoformat(row["time"]).timestamp(),
            math.nan if row["score"] is None else row["score"],
            math.nan if row["length"] is None else row["length"],
            row["outcome"] in ("scored", "no_answer"),
            _prompt_number(row),
            hash(row["fingerprint"]),
            file,
            offset,
        ]
        number = len(self.numbers) // len(_COLUMNS)
        self.numbers.fromlist(numbers)
        for name, score in parts:
            self.parts[name].fromlist([number, score])

    def rollouts(self) -> Rollouts:
        table = np.frombuffer(self.numbers).reshape(-1, len(_COLUMNS))
        order = np.argsort(table[:, _COLUMNS.index("time")], kind="stable")
        parts = {}
        for name, pairs in self.parts.items():
            rows, scores = np.frombuffer(pairs).reshape(-1, 2).T
            column = np.full(len(table), np.nan)
            column[rows.astype(int)] = scores
            parts[name] = column[order]
        columns = {name: table[order, index] for index, name in enumerate(_COLUMNS)}
        return Rollouts(**columns, parts=parts)


def _prompt_number(row: dict[str, Any]) -> float:
    if row["prompt"] is None:
        return math.nan
    return _hash_of_prompt(orjson.dumps({"prompt": row["prompt"], "tools": row.get("tools"), "completion": ""}))


@lru_cache(maxsize=1024)  # The rollouts of one prompt lie close together.
def _hash_of_prompt(item: bytes) -> int:
    [sample] = Item.model_validate_json(item).samples()
    return hash(prompt_key(sample))


class Record:
    def __init__(self, source: Path) -> None:
        """`source` is a folder of the server's files, or one of them."""
        if not source.exists():
            raise SetupError(f"there is no folder {source}")
        self._files = sorted(source.glob("*.jsonl")) if source.is_dir() else [source]
        self.bad_lines = 0
        self.first_bad_line = ""
        collectors: defaultdict[str, _Collector] = defaultdict(_Collector)
        for number in range(len(self._files)):
            self._read(number, collectors)
        self.rewards = {
            name: collector.rollouts() for name, collector in sorted(collectors.items()) if collector.numbers
        }
        if not self.rewards:
            cause = f"; {self.first_bad_line} is none" if self.bad_lines else ""
            raise SetupError(f"{source} has no rollouts from `rewardserve serve --record`{cause}")

    def row(self, rollouts: Rollouts, index: int) -> dict[str, Any] | None:
        """None if a running server has deleted its file since."""
        try:
            with self._files[int(rollouts.file[index])].open("rb") as file:
                file.seek(int(rollouts.offset[index]))
                return dict(orjson.loads(file.readline().removeprefix(_BYTE_ORDER_MARK)))
        except (FileNotFoundError, ValueError):
            return None

    def _read(self, number: int, collectors: defaultdict[str, _Collector]) -> None:
        path = self._files[number]
        offset = 0
        try:
            with path.open("rb", buffering=2**20) as file:
                for count, line in enumerate(file, start=1):
                    try:
                        row = orjson.loads(line.removeprefix(_BYTE_ORDER_MARK))
                        collectors[str(row["model"])].add(row, number, offset)
                    except (ValueError, LookupError, TypeError, AttributeError):
                        if line.strip():
                            self.bad_lines += 1
                            self.first_bad_line = self.first_bad_line or f"{path.name} line {count}"
                    offset += len(line)
        except FileNotFoundError:
            pass  # A running server has deleted it.
        except OSError as error:
            raise SetupError(f"cannot read {path}: {error.strerror}") from None
