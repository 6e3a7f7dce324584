"""Inside the sandbox: holds the completion's code, and answers the examiner's calls. It is not trusted.

Only plain data crosses, as JSON. Any other object stays here, and the examiner gets a handle to it.
"""

import io
import json
import os
import sys
from collections.abc import Callable
from typing import Any

_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


def pack(value: Any, handle: Callable[[Any], int]) -> Any:
    if type(value).__module__ == "numpy" and value.shape == ():
        value = value.item()
    if value is None or isinstance(value, (bool, float, str)):
        return value
    if isinstance(value, int):
        return ["int", hex(value)]  # Python refuses to write a long one in decimal.
    if isinstance(value, dict):
        return ["dict", [[pack(key, handle), pack(entry, handle)] for key, entry in value.items()]]
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if isinstance(value, complex):
        return ["complex", [value.real, value.imag]]
    for name, container in _CONTAINERS.items():
        if isinstance(value, container):
            return [name, [pack(entry, handle) for entry in value]]
    return ["handle", handle(value)]


def unpack(packed: Any, held: Callable[[int], Any]) -> Any:
    if not isinstance(packed, list):
        return packed
    name, body = packed
    if name == "dict":
        return {unpack(key, held): unpack(entry, held) for key, entry in body}
    if name in _CONTAINERS:
        return _CONTAINERS[name](unpack(entry, held) for entry in body)
    readers: dict[str, Callable[[Any], Any]] = {
        "int": lambda digits: int(digits, 16),
        "bytes": bytes.fromhex,
        "complex": lambda parts: complex(*parts),
        "handle": held,
    }
    return readers[name](body)


def _load(code: str) -> dict[str, Any]:
    sys.modules["solution"] = module = type(sys)("solution")
    exec(code, scope := vars(module))
    return {name: value for name, value in scope.items() if not name.startswith("__") and type(value) is not type(sys)}


def _run(code: str, text: str) -> str:
    """As a program, from its input to its output."""
    with open("input", "w+", encoding="utf-8") as source, open("output", "w+b") as sink:  # noqa: PTH123
        source.write(text)
        source.seek(0)
        os.dup2(source.fileno(), 0)
        os.dup2(sink.fileno(), 1)
        sys.stdout = io.TextIOWrapper(io.FileIO(1, "w", closefd=False), encoding="utf-8")
        try:
            exec(code, {"__name__": "__main__"})
        except SystemExit as stop:
            if stop.code:
                raise
        sys.stdout.flush()
        sink.seek(0)
        return sink.read().decode()


def main() -> None:
    calls, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    for stream in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    objects: list[Any] = [_load, _run, getattr, list, len, bool, lambda holder, key: holder[key], next]

    def handle(value: Any) -> int:
        objects.append(value)
        return len(objects) - 1

    for line in calls:
        function, arguments, keywords = unpack(json.loads(line), objects.__getitem__)
        try:
            result = function(*arguments, **keywords)
            reply = ["returned", result, () if function in objects[:2] else arguments]
        except Exception as error:
            reply = ["raised", [each.__name__ for each in type(error).__mro__], str(error)]
        print(json.dumps(pack(reply, handle)), file=replies, flush=True)


if __name__ == "__main__":
    main()
