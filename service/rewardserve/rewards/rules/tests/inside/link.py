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
        self._source = source
        self._sink = sink
        self._longest = longest

    def perform(self, operation: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        return OPERATIONS[operation](*arguments, **keywords)

    def lost(self) -> NoReturn:
        """Called when the other side has gone, or has sent a malformed message."""
        sys.exit()

    def take_output(self) -> str:
        """What has been printed here, for a test that captures it."""
        return ""

    def ask(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any:
        self._send(["ask", operation, arguments, keywords])
        return self.serve(operation, arguments)

    def serve(self, asked: str = "", arguments: tuple[Any, ...] = ()) -> Any:
        """Answers the other side's calls, until the reply to the operation that was `asked` comes."""
        while True:
            kind, *message = self._receive()
            if kind != "ask":
                break
            self._send(self._answer(*message))
        value, changed, printed = message
        sys.stdout.write(printed)
        for argument, now in zip(arguments, changed):  # noqa: B905 (it is empty where nothing can have changed)
            _update(argument, now)
        if kind == "returned":
            return value
        if isinstance(value, StopIteration) and asked != "next":
            raise RuntimeError(value)  # Inside `all(map(...))`, it would end a test's loop as if all had passed.
        raise value

    def _answer(self, operation: str, arguments: list[Any], keywords: dict[str, Any]) -> list[Any]:
        try:
            outcome = ["returned", self.perform(operation, arguments, keywords)]
        except Exception as error:
            outcome = ["raised", error]
        changed = arguments if operation == "call" else ()
        return [*outcome, changed, self.take_output()]

    def _send(self, message: list[Any]) -> None:
        line = json.dumps([self.pack(part) for part in message]).encode()
        try:
            self._sink.write(line + b"\n")
            self._sink.flush()
        except OSError:
            self.lost()

    def _receive(self) -> list[Any]:
        """["ask", operation, arguments, keywords], or ["returned" or "raised", value, arguments, printed text]."""
        try:
            kind, first, second, third = map(self.unpack, json.loads(self._source.readline(self._longest)))
        except Exception:
            self.lost()
        if kind != "ask" and not (isinstance(third, str) and (kind == "returned" or isinstance(first, Exception))):
            self.lost()
        return [kind, first, second, third]


def _update(argument: Any, now: Any) -> None:
    """An argument may have been changed in place, and so may what it holds."""
    if type(argument) is not type(now) and not (isinstance(argument, dict) and isinstance(now, dict)):
        return
    if isinstance(argument, list):
        argument[:] = now if is_flat(now) else _kept(argument, now)
    elif isinstance(argument, dict):
        entries = dict(now.items())
        for key, entry in now.items():
            if key in argument and _is_unchanged(argument[key], entry):
                entries[key] = argument[key]
        argument.clear()
        dict.update(argument, entries)
    elif type(argument).__name__ in ("set", "deque", "bytearray"):
        argument.clear()
        if isinstance(argument, set):
            argument.update(now)
        else:
            argument.extend(now)
    elif type(argument).__name__ == "ndarray" and argument.shape == now.shape and argument.flags.writeable:
        argument[...] = now


def _kept(old: list[Any], new: list[Any]) -> Iterator[Any]:
    """The new entries. A container that has not changed stays the object that the test knows."""
    for place, entry in enumerate(new):
        if place < len(old) and _is_unchanged(old[place], entry):
            yield old[place]
        else:
            yield entry


def _is_unchanged(old: Any, new: Any) -> bool:
    """Whether both are containers, with the same content."""
    return type(new) in (list, dict, set) and type(old) is type(new) and repr(old) == repr(new)
