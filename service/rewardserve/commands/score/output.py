"""The output file: written by one run at a time, never overwritten, and continued only with the same scores."""

import fcntl
import hashlib
import json
import logging
import math
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

from rewardserve.data.item_reader import Row
from rewardserve.data.tables import Record, Renamed
from rewardserve.errors import SetupError

log = logging.getLogger(__name__)

_ADVICE = "it is never overwritten, so choose another --output"
# An advantage magnifies the last digits of close scores.
_TOLERANCES = {"score": 1e-4, "scores": 1e-4, "advantage": 1e-2, "advantages": 1e-2}


@dataclass(frozen=True)
class Stamp:
    """Every row's `scored_by`. Stored files have it, so its form must not change."""

    model: str
    options: dict[str, Any]
    renamed: Renamed

    def text(self, fingerprint: str | None = None) -> str:
        options = self.options | {"fingerprint": fingerprint or self.options["fingerprint"]}
        digest = hashlib.sha256(json.dumps([options, self.renamed], sort_keys=True).encode()).hexdigest()[:6]
        return f"{self.model}@{options['fingerprint']}/{digest}"

    def differs_only_in_fingerprint(self, other: str) -> bool:
        return other == self.text(other.rpartition("@")[2].partition("/")[0])


class Done(NamedTuple):
    rows: int = 0
    bad: int = 0
    unsure: int = 0
    """How many of the first rows must be scored again, to show that another fingerprint gave the same scores."""


class Output:
    def __init__(self, path: Path | None, stamp: Stamp) -> None:
        """With no `path`, the rows go to stdout."""
        self._path, self._stamp, self._scored_by = path, stamp, stamp.text()
        self._is_stored = path is not None and (path.is_file() or not path.exists())  # As against a pipe.
        try:
            self._file: IO[bytes] = path.open("a+b" if self._is_stored else "ab") if path else sys.stdout.buffer
        except OSError as error:
            raise self._failure(error) from None

    def __enter__(self) -> Self:
        try:
            if self._is_stored:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise SetupError(f"another run is writing {self._path}; wait for it, or choose another --output") from None
        except OSError as error:
            log.warning("%s cannot be locked (%s), so let no other run write it", self._path, error.strerror)
        return self

    def __exit__(self, *_: object) -> None:
        if self._path:
            with suppress(OSError):  # Each row was flushed, so a failure has been reported.
                self._file.close()

    def write(self, record: Record, added: Row) -> None:
        """A column of the row's own is never overwritten."""
        columns = {_free_name(name, record.stored): value for name, value in added.items()}
        columns[_free_name("scored_by", record.stored)] = self._scored_by
        try:
            self._file.write(json.dumps(record.stored | columns, default=str).encode() + b"\n")
            self._file.flush()
        except OSError as error:
            raise self._failure(error) from None

    def read_done(self, records: Iterator[Record]) -> Done:
        """Checks the rows that it has against the input's, and drops a last line that an interruption cut off."""
        if not self._is_stored:
            return Done()
        done = bad = unsure = length = 0
        self._file.seek(0)
        try:
            for line in self._file:
                if not line.endswith(b"\n") and done:
                    break
                row, [record] = json.loads(line), islice(records, 1)
                if json.dumps({name: row[name] for name in record.stored}) != json.dumps(record.stored, default=str):
                    raise ValueError
                done, bad, length = done + 1, bad + (_free_name("error", record.stored) in row), length + len(line)
                if (earlier := row[_free_name("scored_by", record.stored)]) != self._scored_by:
                    if not self._stamp.differs_only_in_fingerprint(earlier):
                        raise SetupError(
                            f"{self._path} was scored by {earlier}, and this is {self._scored_by}; {_ADVICE}"
                        )
                    unsure = done
            self._file.truncate(length)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise SetupError(
                f"line {done + 1} of {self._path} is not this input's row with its score; {_ADVICE}"
            ) from None
        except OSError as error:
            raise SetupError(f"cannot continue {self._path}: {error.strerror}") from None
        if done:
            log.info("continuing after %d rows", done)
        return Done(done, bad, unsure)

    def stored_scores(self, records: Iterable[Record]) -> Iterator[tuple[Record, Row]]:
        """Of the rows that are done, whose `records` these are."""
        self._file.seek(0)
        for record, line in zip(records, self._file, strict=False):
            row = json.loads(line)
            yield record, {name: row[own] for name in _TOLERANCES if (own := _free_name(name, record.stored)) in row}

    def confirm(self, scored: Iterable[tuple[Record, Row]]) -> None:
        """That its first rows hold these scores."""
        log.info("the reward's fingerprint has changed, so the rows that are done are checked")
        self._file.seek(0)
        for number, ((record, added), line) in enumerate(zip(scored, self._file, strict=False), start=1):
            row = json.loads(line)
            for name, tolerance in _TOLERANCES.items():
                if not _close(row.get(_free_name(name, record.stored)), added.get(name), tolerance):
                    earlier = row[_free_name("scored_by", record.stored)]
                    raise SetupError(
                        f"{self._path} was scored by {earlier}, and this is {self._scored_by}, "
                        f"which gives line {number} another {name}; {_ADVICE}"
                    )

    def _failure(self, error: OSError) -> SetupError:
        return SetupError(f"cannot write {self._path or 'the rows'}: {error.strerror}")


def _close(stored: Any, new: Any, tolerance: float) -> bool:
    if isinstance(stored, list) and isinstance(new, list):
        return len(stored) == len(new) and all(_close(*pair, tolerance) for pair in zip(stored, new, strict=True))
    if isinstance(stored, int | float) and isinstance(new, int | float):
        return math.isclose(stored, new, rel_tol=tolerance, abs_tol=tolerance)
    return bool(stored == new)


def _free_name(name: str, values: Row) -> str:
    return _free_name(f"new_{name}", values) if name in values else name
