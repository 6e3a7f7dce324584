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
        settings = json.dumps([options, self.renamed], sort_keys=True)
        digest = hashlib.sha256(settings.encode()).hexdigest()[:6]
        return f"{self.model}@{options['fingerprint']}/{digest}"

    def differs_only_in_fingerprint(self, other: str) -> bool:
        _, _, after_model = other.rpartition("@")
        fingerprint, _, _ = after_model.partition("/")
        return other == self.text(fingerprint)


class Done(NamedTuple):
    rows: int = 0
    bad: int = 0
    unsure: int = 0
    """How many of the first rows must be scored again, to show that another fingerprint gave the same scores."""


class Output:
    def __init__(self, path: Path | None, stamp: Stamp) -> None:
        """With no `path`, the rows go to stdout."""
        self._path = path
        self._stamp = stamp
        self._scored_by = stamp.text()
        self._is_stored = path is not None and (path.is_file() or not path.exists())  # As against a pipe.
        try:
            self._file = self._open()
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
        """A column that the input row already has is never overwritten."""
        columns = {_free_name(name, record.stored): value for name, value in added.items()}
        columns[_free_name("scored_by", record.stored)] = self._scored_by
        try:
            self._file.write(json.dumps(record.stored | columns, default=str).encode() + b"\n")
            self._file.flush()
        except OSError as error:
            raise self._failure(error) from None

    def read_done(self, records: Iterator[Record]) -> Done:
        """Checks the stored rows against the input's, and drops a last line that an interruption cut off."""
        if not self._is_stored:
            return Done()
        done = bad = unsure = length = 0
        self._file.seek(0)
        try:
            for line in self._file:
                if not line.endswith(b"\n") and done:
                    break
                row = json.loads(line)
                [record] = islice(records, 1)  # A ValueError if the input has ended.
                if not _has_columns_of(record, row):
                    raise ValueError
                if _free_name("error", record.stored) in row:
                    bad += 1
                earlier = row[_free_name("scored_by", record.stored)]
                done += 1
                length += len(line)
                if earlier != self._scored_by:
                    self._check_same_options(earlier)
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
        """Gives each of the `records`, which must be done, with the scores that the file has for it."""
        self._file.seek(0)
        for record, line in zip(records, self._file, strict=False):
            row = json.loads(line)
            scores = {}
            for name in _TOLERANCES:
                column = _free_name(name, record.stored)
                if column in row:
                    scores[name] = row[column]
            yield record, scores

    def confirm(self, scored: Iterable[tuple[Record, Row]]) -> None:
        """Raises unless the file's first rows hold these scores."""
        log.info("the reward's fingerprint has changed, so the rows that are done are checked")
        self._file.seek(0)
        for number, ((record, added), line) in enumerate(zip(scored, self._file, strict=False), start=1):
            row = json.loads(line)
            for name, tolerance in _TOLERANCES.items():
                stored = row.get(_free_name(name, record.stored))
                if not _is_close(stored, added.get(name), tolerance):
                    earlier = row[_free_name("scored_by", record.stored)]
                    raise SetupError(
                        f"{self._path} was scored by {earlier}, and this is {self._scored_by}, "
                        f"which gives line {number} another {name}; {_ADVICE}"
                    )

    def _open(self) -> IO[bytes]:
        if self._path is None:
            return sys.stdout.buffer
        return self._path.open("a+b" if self._is_stored else "ab")

    def _check_same_options(self, earlier: str) -> None:
        if not self._stamp.differs_only_in_fingerprint(earlier):
            raise SetupError(f"{self._path} was scored by {earlier}, and this is {self._scored_by}; {_ADVICE}")

    def _failure(self, error: OSError) -> SetupError:
        return SetupError(f"cannot write {self._path or 'the rows'}: {error.strerror}")


def _has_columns_of(record: Record, row: Row) -> bool:
    """Compared as JSON, since the row has been through it. A missing column raises a KeyError."""
    columns = {name: row[name] for name in record.stored}
    return json.dumps(columns) == json.dumps(record.stored, default=str)


def _is_close(stored: Any, new: Any, tolerance: float) -> bool:
    if isinstance(stored, list) and isinstance(new, list):
        return len(stored) == len(new) and all(_is_close(*pair, tolerance) for pair in zip(stored, new, strict=True))
    if isinstance(stored, int | float) and isinstance(new, int | float):
        return math.isclose(stored, new, rel_tol=tolerance, abs_tol=tolerance)
    return bool(stored == new)


def _free_name(name: str, row: Row) -> str:
    while name in row:
        name = f"new_{name}"
    return name
