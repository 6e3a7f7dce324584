"""Where a run keeps its state. The output folder appears only once it is whole."""

import json
import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rewardserve.errors import SetupError

log = logging.getLogger(__name__)

DATA = "content of the data"
_RUN_FILE, _WHOLE_MARK = "run.json", "whole"
# The data is known by a digest of its tokens. Rendering 1 wrote reasoning, tools and calls in other ways.
_RENDERING = 2


class Workplace:
    def __init__(self, output: Path) -> None:
        self.output = output.resolve()
        self.folder = self.output.with_name(f"{self.output.name}.unfinished")
        if self.output.exists() and (self.output.is_file() or any(self.output.iterdir())):
            raise SetupError(f"{output} is not empty, and is never overwritten; choose another --output")

    def last_state(self) -> Path | None:
        marks = self.folder.glob(f"checkpoint-*/{_WHOLE_MARK}")
        return max((mark.parent for mark in marks), key=lambda path: int(path.name.split("-")[1]), default=None)

    def claim(self, run: dict[str, Any], has_rich_chats: Callable[[], bool]) -> None:
        """`run` is all that decides the weights. Only the same run may go on from a state that is here."""
        file = self.folder / _RUN_FILE
        try:
            if state := self.last_state():
                earlier = json.loads(file.read_bytes())
                changed = [name for name, value in run.items() if earlier.get(name) != value]
                if changed == [DATA] and earlier.get("rendering", 1) < _RENDERING and has_rich_chats():
                    log.warning("this version renders reasoning and tools anew, so it cannot check the data")
                elif changed:
                    raise SetupError(
                        f"{self.folder} holds an interrupted run with another {changed[0]}; go on with the same "
                        "settings, or delete that folder"
                    )
                log.info("going on from %s", state)
                return
            if self.folder.exists() and not file.exists() and any(self.folder.iterdir()):
                raise SetupError(f"{self.folder} is in the way; choose another --output")
            self.folder.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(run | {"rendering": _RENDERING}, indent=2), "utf-8")
        except (OSError, ValueError) as error:
            raise SetupError(f"cannot use {self.folder}: {error}") from None

    def mark_whole(self, step: int) -> None:
        (self.folder / f"checkpoint-{step}" / _WHOLE_MARK).touch()

    def tidy(self) -> None:
        """After a failure, the folder stays only if a run can go on from it."""
        if not self.last_state():
            shutil.rmtree(self.folder, ignore_errors=True)

    @contextmanager
    def publishing(self) -> Iterator[Path]:
        shutil.rmtree(final := self.folder / "final", ignore_errors=True)
        final.mkdir()
        yield final
        for weights in final.glob("*.safetensors"):  # They are written for their owner's eyes only.
            shutil.copymode(self.folder / _RUN_FILE, weights)
        try:
            final.replace(self.output)
        except OSError as error:
            raise SetupError(f"cannot write {self.output} ({error.strerror}); the checkpoint is in {final}") from None
        shutil.rmtree(self.folder)
