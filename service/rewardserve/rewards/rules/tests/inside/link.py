"""Calls between the examiner and the solver, over two pipes."""

import json
import sys
from collections.abc import Iterator
from typing import IO, Any, NoReturn

from rewardserve.rewards.rules.tests.inside.handle import OPERATIONS
from rewardserve.rewards.rules.tests.inside.packing import Packer, is_flat


class Link(Packer):
    """One side. While it waits for a reply, it answers the other side's calls."""

    def __init__(self, source: IO[bytes], sink: IO[bytes], longest: int = -1) -> None:
        super().__init__()
        self._source, self._sink, self._longest = source, sink, longest

    def perform(self, operation: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        return OPERATIONS[operation](*arguments, **keywords)

    def lost(self) -> NoReturn:
        """The other side has gone, or has said something senseless."""
        sys.exit()

    def take_output(self) -> str:
        """What has been printed here, for a test that captures it."""
        return ""

    def ask(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any:
        self._send(["ask", operation, arguments, keywords])
        return self.serve(operation, arguments)

    def serve(self, asked: str = "", arguments: tuple[Any, ...] = ()) -> Any:
        """Until the reply to what was `asked` comes."""
        while True:
            kind, *message = self._receive()
            if kind != "ask":
                break
            self._send(self._answer(*message))
        value, changed, printed = message
        sys.stdout.write(printed)
        for given, now in zip(arguments, changed):  # noqa: B905 (it is empty where nothing can have changed)
            _update(given, now)
        if kind == "returned":
            return value
        # Inside `all(map(...))`, it would end a test's loop as if all had passed.
        raise RuntimeError(value) if isinstance(value, StopIteration) and asked != "next" else value

    def _answer(self, operation: str, arguments: list[Any], keywords: dict[str, Any]) -> list[Any]:
        try:
            outcome = ["returned", self.perform(operation, arguments, keywords)]
        except Exception as error:
            outcome = ["raised", error]
        return [*outcome, arguments if operation == "call" else (), self.take_output()]

    def _send(self, message: list[Any]) -> None:
        line = json.dumps([self.pack(part) for part in message]).encode()
        try:
            self._sink.write(line + b"\n")
            self._sink.flush()
        except OSError:
            self.lost()

    def _receive(self) -> list[Any]:
        try:
            kind, first, second, third = map(self.unpack, json.loads(self._source.readline(self._longest)))
        except Exception:
            self.lost()
        if kind != "ask" and not (isinstance(third, str) and (kind == "returned" or isinstance(first, Exception))):
            self.lost()
        return [kind, first, second, third]


def _update(given: Any, now: Any) -> None:
    """An argument may have been changed in place, and so may what it holds."""
    if type(given) is not type(now) and not (isinstance(given, dict) and isinstance(now, dict)):
        return
    if isinstance(given, list):
        given[:] = now if is_flat(now) else _kept(given, now)
    elif isinstance(given, dict):
        entries = {key: next(_kept([given[key]], [new])) if key in given else new for key, new in now.items()}
        given.clear()
        dict.update(given, entries)
    elif type(given).__name__ in ("set", "deque", "bytearray"):
        given.clear()
        (given.update if isinstance(given, set) else given.extend)(now)
    elif type(given).__name__ == "ndarray" and given.shape == now.shape and given.flags.writeable:
        given[...] = now


def _kept(old: list[Any], new: list[Any]) -> Iterator[Any]:
    """The new entries. A container that has not changed stays the object that the test knows."""
    for place, entry in enumerate(new):
        comparable = place < len(old) and type(entry) in (list, dict, set) and type(old[place]) is type(entry)
        yield old[place] if comparable and repr(old[place]) == repr(entry) else entry
