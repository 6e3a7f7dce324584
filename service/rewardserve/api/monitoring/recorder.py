"""`serve --record`: each scored rollout as a line of JSON. Rows are dropped before a request is made to wait."""

import asyncio
import logging
import os
import secrets
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import orjson

from rewardserve.config import ServerOptions
from rewardserve.data.messages import Message
from rewardserve.data.sample import Sample, Steps
from rewardserve.errors import SetupError
from rewardserve.rewards.protocol import ItemScore, outcome_of
from rewardserve.rewards.scoring import ScoringResult

log = logging.getLogger(__name__)

_OWN_FILES = "rollouts-????????T??????-????????.jsonl"
_FILES_IN_LIMIT = 64
_MOST_WAITING_BYTES = 2**28
_WRITE_BUFFER_BYTES = 2**17
_WRITE_SECONDS = 0.25
_CLOSE_SECONDS = 10


def check_folder(options: ServerOptions) -> None:
    if not options.record:
        return
    try:
        options.record.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"cannot record in {options.record}: {error.strerror}") from None
    if not os.access(options.record, os.W_OK | os.X_OK):
        raise SetupError(f"cannot record in {options.record}: it may not be written to")


class Recorder:
    """The event loop makes the lines, once the reply is out. Only a thread of its own touches the disk."""

    def __init__(self, folder: Path, most_bytes: int, count: Callable[[str, int], None]) -> None:
        """`count` gets "written" or "dropped", and a number of rollouts."""
        self._files = _Files(folder, most_bytes)
        self._count = count
        self._waiting: deque[bytes] = deque()
        self._bytes_in = self._bytes_out = 0  # Each has one writer, and so needs no lock.
        self._closing = threading.Event()
        self._failing = False
        self._thread = threading.Thread(target=self._keep_writing, name="recorder", daemon=True)
        self._thread.start()

    def add(self, samples: Sequence[Sample], scored: ScoringResult) -> None:
        asyncio.get_running_loop().call_soon(self._enqueue, samples, scored)

    def close(self) -> None:
        self._closing.set()
        self._thread.join(_CLOSE_SECONDS)

    def _enqueue(self, samples: Sequence[Sample], scored: ScoringResult) -> None:
        most_bytes_in = self._bytes_out + _MOST_WAITING_BYTES
        for done, row in enumerate(_rows(samples, scored)):
            if self._bytes_in > most_bytes_in:
                self._count("dropped", len(samples) - done)
                return
            line = _dumped(row, orjson.OPT_APPEND_NEWLINE)
            self._bytes_in += len(line)
            self._waiting.append(line)

    def _keep_writing(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closing.wait(_WRITE_SECONDS)
            for lines in self._batches(len(self._waiting)):
                self._write(lines)

    def _batches(self, count: int) -> Iterator[list[bytes]]:
        """Takes `count` waiting lines, in batches that are at most about one file long."""
        lines = []
        size = 0
        for remaining in reversed(range(count)):
            lines.append(self._waiting.popleft())
            size += len(lines[-1])
            if size >= self._files.file_bytes or remaining == 0:
                yield lines
                self._bytes_out += size
                lines = []
                size = 0

    def _write(self, lines: list[bytes]) -> None:
        try:
            self._files.append(lines)
        except OSError as error:
            if not self._failing:
                log.warning("rollouts are not being recorded: %s", error)
            self._failing = True
            self._count("dropped", len(lines))
        else:
            self._failing = False
            self._count("written", len(lines))


class _Files:
    """Each process appends to files of its own. Any of them deletes the folder's oldest, to stay within the limit."""

    def __init__(self, folder: Path, most_bytes: int) -> None:
        self._folder = folder.absolute()
        self._most_bytes = most_bytes
        self.file_bytes = most_bytes // _FILES_IN_LIMIT
        self._start_file()

    def append(self, lines: list[bytes]) -> None:
        """All of them or none, since half a line would make the file unreadable."""
        size = sum(map(len, lines))
        if size > self._most_bytes // 2:
            raise OSError(f"{size} bytes at once are too many for record_mb")
        if self._written >= self.file_bytes:
            self._start_file()
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._make_room(size)
        size_before = self._current.stat().st_size if self._current.exists() else 0
        try:
            with self._current.open("ab", buffering=_WRITE_BUFFER_BYTES) as file:
                file.writelines(lines)
        except OSError:
            if size_before:
                os.truncate(self._current, size_before)
            else:
                self._current.unlink(missing_ok=True)
            raise
        self._written += size

    def _start_file(self) -> None:
        name = f"rollouts-{datetime.now(UTC):%Y%m%dT%H%M%S}-{secrets.token_hex(4)}.jsonl"
        self._current = self._folder / name
        self._written = 0

    def _make_room(self, needed: int) -> None:
        files = []
        for path in self._folder.glob(_OWN_FILES):
            with suppress(FileNotFoundError):  # Another process has just deleted it.
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, path))
        total = needed
        for _, size, path in sorted(files, reverse=True):
            total += size
            if total > self._most_bytes:
                path.unlink(missing_ok=True)


def _rows(samples: Sequence[Sample], scored: ScoringResult) -> Iterator[dict[str, Any]]:
    """Every row has every column, so that a reader which infers them from the first rows finds them all."""
    time = datetime.now(UTC)
    name = scored.reward.name
    fingerprint = scored.reward.fingerprint
    previous = prompt = None
    for sample, item, score in zip(samples, scored.results.items, scored.scores, strict=True):
        if sample.prompt is not previous:  # The completions of one prompt share its object.
            previous = sample.prompt
            prompt = orjson.Fragment(_dumped(sample.prompt))
        detail = item.detail if isinstance(item, ItemScore) else {}
        row: dict[str, Any] = {
            "time": time,
            "model": name,
            "fingerprint": fingerprint,
            "score": score,
            "outcome": outcome_of(item),
            "parts": detail.get("parts"),
            "route": detail.get("route"),
            "length": sample.length,
            "prompt": prompt,
            "completion": sample.completion,
            "rendered": None,
            "tools": sample.tools,
            "chat_template_kwargs": sample.chat_template_kwargs,
            "reference": sample.reference,
            "metadata": sample.metadata,
        }
        if sample.verbatim:
            row.update(prompt=None, completion=None, rendered=sample.verbatim.content)
        yield row


def _dumped(value: Any, option: int | None = None) -> bytes:
    try:
        return orjson.dumps(value, _as_json, option)
    except orjson.JSONEncodeError:
        return orjson.dumps(_readable(value), _as_json, option)


def _as_json(value: Any) -> Any:
    if isinstance(value, Message):
        return value.turn
    if isinstance(value, Steps):
        return {"steps": value.steps}
    return float(value)


def _readable(value: Any) -> Any:
    """One lone surrogate, or one integer of over 64 bits, would make DuckDB or pandas refuse the whole file."""
    match value:
        case str():
            return value.encode(errors="replace").decode()
        case int() if value.bit_length() >= 64:
            return str(value)
        case Message() | Steps():
            return _readable(_as_json(value))
        case list():
            return list(map(_readable, value))
        case dict():
            return {_readable(key): _readable(entry) for key, entry in value.items()}
    return value
