"""Where a run keeps its state. The output folder appears only once it is whole."""

import fcntl
import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
from safetensors import SafetensorError

from rewardserve.errors import SetupError

log = logging.getLogger(__name__)

DATA = "content of the data"
_RUN_FILE = "run.json"
_WHOLE_MARK = "whole"
_LOCK_FILE = "lock"
# The data is known by a digest of its tokens. Rendering 1 wrote reasoning, tools, calls and history in other ways.
_RENDERING = 2
# Two are kept while a third is written.
_MOST_STATES = 3


class RunFolder:
    def __init__(self, output: Path) -> None:
        self.output = output.resolve()
        if _is_mount_point(self.output):
            raise SetupError(
                f"{output} is a mount point, which a finished folder cannot replace; "
                f"choose one inside it, such as --output {output / 'model'}"
            )
        self.folder = self.output.with_name(f"{self.output.name}.unfinished")
        self.rows_file = self.folder / "rows.spool"
        self.examples_file = self.folder / "examples.spool"
        self._check_unused()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Locks the folder for this run. After a failure, it stays only if it has something to go on from."""
        with self.writing():
            ours = any((self.folder / name).exists() for name in (_RUN_FILE, _LOCK_FILE))
            if self.folder.exists() and not ours and any(self.folder.iterdir()):
                raise SetupError(f"{self.folder} is in the way; choose another --output")
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = (self.folder / _LOCK_FILE).open("ab")
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise SetupError(f"another run is writing {self.output}; choose another --output") from None
            except OSError as error:
                log.warning("%s cannot be locked (%s), so let no other run use it", self.folder, error.strerror)
            try:
                self._check_unused()  # Another run may have finished since.
                yield
            finally:
                for file in (self.rows_file, self.examples_file):
                    file.unlink(missing_ok=True)
                if not self.last_state() and not (self.folder / "finished").exists():
                    shutil.rmtree(self.folder, ignore_errors=True)

    @contextmanager
    def writing(self, *others: type[BaseException]) -> Iterator[None]:
        """`others` are the further errors that a failed write may raise here."""
        failures: tuple[type[BaseException], ...] = (OSError, SafetensorError, *others)
        try:
            yield
        except failures as error:
            message = f"cannot write in {self.folder}"
            if self.folder.is_dir():
                message += f", which has {_size(shutil.disk_usage(self.folder).free)} free"
            message += f": {error}"
            if self.last_state():
                message += "; the same command goes on from the last state"
            raise SetupError(message) from None

    def last_state(self) -> Path | None:
        states = [mark.parent for mark in self.folder.glob(f"checkpoint-*/{_WHOLE_MARK}")]
        return max(states, key=_step_of, default=None)

    def is_of_first_release(self) -> bool:
        """Whether it holds a state of a run that 0.1.0 began."""
        return bool(self.last_state()) and "rendering" not in self._earlier()

    def claim(self, run: dict[str, Any], is_read_anew: bool) -> None:
        """`run` is all that decides the weights. Only the same run may go on from a state that is here."""
        state = self.last_state()
        if not state:
            (self.folder / _RUN_FILE).write_text(json.dumps(run | {"rendering": _RENDERING}, indent=2), "utf-8")
            return
        changed = _changed_settings(self._earlier(), run)
        if changed == [DATA] and self.is_of_first_release() and is_read_anew:
            log.warning("this version reads or renders some of the rows anew, so it cannot check the data")
        elif changed:
            raise SetupError(
                f"{self.folder} holds an interrupted run with another {changed[0]}; go on with the same "
                "settings, or delete that folder"
            )
        log.info("going on from %s", state)

    def check_room(self, checkpoint: int, state: int, states: int) -> None:
        """Takes the bytes of the checkpoint and of one state, and how many states the run saves."""
        while_training = min(states, _MOST_STATES) * state
        while_publishing = min(states, _MOST_STATES - 1) * state + checkpoint
        already_written = sum(file.stat().st_size for file in self.folder.glob("checkpoint-*/**/*"))
        needed = max(while_training, while_publishing) - already_written
        free = shutil.disk_usage(self.folder).free
        if needed > free:
            advice = "make room, or choose another --output"
            if states:
                advice += ", or raise --save-steps"
            raise SetupError(f"the run needs {_size(needed)} in {self.folder}, and {_size(free)} are free; {advice}")

    def mark_whole(self, step: int) -> None:
        (self.folder / f"checkpoint-{step}" / _WHOLE_MARK).touch()

    @contextmanager
    def publishing(self) -> Iterator[Path]:
        final = self.folder / "final"
        finished = self.folder / "finished"
        with self.writing():
            self.examples_file.unlink(missing_ok=True)
            for stale in (final, finished):
                shutil.rmtree(stale, ignore_errors=True)
            final.mkdir()
            yield final
            for weights in final.glob("*.safetensors"):  # safetensors makes files that only their owner can read.
                shutil.copymode(self.folder / _RUN_FILE, weights)
            final.replace(finished)
        try:
            finished.replace(self.output)
        except OSError as error:
            raise SetupError(
                f"cannot write {self.output} ({error.strerror}); the checkpoint is in {finished}"
            ) from None
        shutil.rmtree(self.folder, ignore_errors=True)

    def _earlier(self) -> dict[str, Any]:
        try:
            return dict(json.loads((self.folder / _RUN_FILE).read_bytes()))
        except (OSError, ValueError) as error:
            raise SetupError(f"cannot use {self.folder}: {error}") from None

    def _check_unused(self) -> None:
        if self.output.exists() and (self.output.is_file() or any(self.output.iterdir())):
            raise SetupError(f"{self.output} is not empty, and is never overwritten; choose another --output")


def _is_mount_point(folder: Path) -> bool:
    if os.path.ismount(folder):
        return True
    return any(partition.mountpoint == str(folder) for partition in psutil.disk_partitions(True))


def _step_of(state: Path) -> int:
    return int(state.name.split("-")[1])


def _changed_settings(earlier: dict[str, Any], run: dict[str, Any]) -> list[str]:
    changed = []
    for name, setting in run.items():
        if name in earlier:
            if setting != earlier[name]:
                changed.append(name)
        elif setting:  # A setting that is newer than the earlier run was off in it.
            changed.append(name)
    return changed


def _size(count: int) -> str:
    if count >= 1e9:
        return f"{count / 1e9:.1f} GB"
    return f"{count / 1e6:.1f} MB"
