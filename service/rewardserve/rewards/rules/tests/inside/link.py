"""Calls between the examiner and the solver, over two pipes.

Values cross as JSON. Any other object stays at home, and the other side gets a handle to it.
"""

import builtins
import json
import operator
import sys
from collections.abc import Callable, Iterator
from typing import IO, Any, NoReturn

_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
# The standard library's values: for each, its module, and the plain arguments that make it again.
_VALUES: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "complex": ("builtins", lambda value: (value.real, value.imag)),
    "range": ("builtins", lambda value: (value.start, value.stop, value.step)),
    "bytearray": ("builtins", lambda value: (bytes(value),)),
    "slice": ("builtins", lambda value: (value.start, value.stop, value.step)),
    "Decimal": ("decimal", lambda value: (str(value),)),
    "Fraction": ("fractions", lambda value: (value.numerator, value.denominator)),
    "deque": ("collections", lambda value: (list(value), value.maxlen)),
    "Counter": ("collections", lambda value: (dict(value),)),
    "OrderedDict": ("collections", lambda value: (dict(value),)),
    "PosixPath": ("pathlib", lambda value: (str(value),)),
    "date": ("datetime", lambda value: (value.year, value.month, value.day)),
    "datetime": ("datetime", lambda value: (*value.timetuple()[:6], value.microsecond, value.tzinfo)),
    "time": ("datetime", lambda value: (value.hour, value.minute, value.second, value.microsecond, value.tzinfo)),
    "timedelta": ("datetime", lambda value: (value.days, value.seconds, value.microseconds)),
    "timezone": ("datetime", lambda value: (value.utcoffset(None),)),
}
_ERROR_MODULES = {"json.decoder", "statistics", "decimal", "queue", "re", "struct", "binascii"}
# With a plain value on the other side, these would tell the solver what the test expects: `out - 3`, `out == 3`.
BETWEEN_HANDLES = ("eq", "lt", "le", "gt", "ge", "add", "sub", "truediv", "floordiv", "and_", "or_", "matmul")
OPERATIONS: dict[str, Callable[..., Any]] = {
    "call": lambda function, /, *arguments, **keywords: function(*arguments, **keywords),
    "enter": lambda manager: manager.__enter__(),
    "exit": lambda manager: manager.__exit__(None, None, None),
    "await": lambda coroutine: __import__("asyncio").run(coroutine),
    **{name: getattr(builtins, name) for name in ("getattr", "setattr", "len", "bool", "iter", "next", "str", "repr")},
    **{name: getattr(builtins, name) for name in ("float", "int", "hash", "abs", "isinstance")},
    **{name: getattr(operator, name) for name in ("getitem", "setitem", "delitem", "neg", "mul", *BETWEEN_HANDLES)},
}


class Handle:
    """An object on the other side. It never equals a plain value."""

    __slots__ = ("_class_name", "_link", "_number")
    _link: "Link"
    _number: int
    _class_name: str

    def __init__(self, link: "Link", number: int, class_name: str) -> None:
        for name, value in (("_link", link), ("_number", number), ("_class_name", class_name)):
            object.__setattr__(self, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that a node of the setup's class is an instance of it on both sides."""
        return self._link.own_class(self._class_name) or Handle

    def __getattr__(self, name: str) -> Any:
        # Libraries probe for such names, and would trust the reply: NumPy takes an address from one.
        if name.startswith("__") and name not in ("__name__", "__doc__", "__dict__"):
            raise AttributeError(name)
        return self._link.ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._link.ask("setattr", self, name, value)

    def __instancecheck__(self, instance: Any) -> bool:
        return type(instance) is Handle and bool(self._link.ask("isinstance", instance, self))

    def __exit__(self, *_: object) -> None:
        self._link.ask("exit", self)  # It is not told of a failed assertion, which it could swallow.


def _forward(operation: str) -> Callable[..., Any]:
    def method(self: Handle, /, *arguments: Any, **keywords: Any) -> Any:
        if operation in BETWEEN_HANDLES and type(arguments[0]) is not Handle:
            return NotImplemented
        return self._link.ask(operation, self, *arguments, **keywords)

    return method


for _operation in OPERATIONS.keys() - {"getattr", "setattr", "isinstance", "exit", "await"}:
    setattr(Handle, f"__{_operation.rstrip('_')}__", _forward(_operation))


class Link:
    """One side. While it waits for a reply, it answers the other side's calls."""

    def __init__(self, source: IO[bytes], sink: IO[bytes], longest: int = -1) -> None:
        self.scope: dict[str, Any] = {}
        """Holds this side's copies of the setup's classes."""
        self._source, self._sink, self._longest = source, sink, longest
        self._own: dict[int, Any] = {}
        self._theirs: dict[int, Any] = {}

    def perform(self, operation: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        return OPERATIONS[operation](*arguments, **keywords)

    def own_class(self, name: str) -> type | None:
        found = self.scope.get(name)
        return found if type(found) is not Handle and _is_class_of(found, self.scope.get("__name__")) else None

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
        line = json.dumps([self._pack(part) for part in message]).encode()
        try:
            self._sink.write(line + b"\n")
            self._sink.flush()
        except OSError:
            self.lost()

    def _receive(self) -> list[Any]:
        try:
            kind, first, second, third = map(self._unpack, json.loads(self._source.readline(self._longest)))
        except Exception:
            self.lost()
        if kind != "ask" and not (isinstance(third, str) and (kind == "returned" or isinstance(first, Exception))):
            self.lost()
        return [kind, first, second, third]

    def _pack(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (str, bool, float) or (kind is int and value.bit_length() < 64):
            return value
        if kind is Handle:
            return ["yours", value._number]
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            return ["namedtuple", list(value._fields), [self._pack(entry) for entry in value]]
        if kind.__name__ in _VALUES and kind.__module__.partition(".")[0] == _VALUES[kind.__name__][0]:
            return ["value", kind.__name__, self._pack(_VALUES[kind.__name__][1](value))]
        if kind.__module__ == "numpy" and hasattr(value, "tolist") and not isinstance(value, type):
            return ["array", self._pack(value.tolist()), value.dtype.str] if value.shape else self._pack(value.item())
        for name, container in _CONTAINERS.items():
            if isinstance(value, container):
                return [name, list(value), "flat"] if _is_flat(value) else [name, list(map(self._pack, value))]
        if isinstance(value, dict):
            return ["dict", [[self._pack(key), self._pack(entry)] for key, entry in value.items()]]
        if isinstance(value, int):
            return ["int", hex(value)]  # Python refuses to write a long one in decimal.
        if isinstance(value, str | float):
            return value
        if isinstance(value, bytes):
            return ["bytes", value.hex()]
        return self._pack_object(value)

    def _pack_object(self, value: Any) -> list[Any]:
        if isinstance(value, Exception):
            return ["error", self._pack(type(value)), self._pack(value.args), self._pack(vars(value))]
        if isinstance(value, type) and value.__module__ == "builtins" and _may_cross(value):
            return ["builtin", value.__name__]
        if isinstance(value, type) and "_mirrors" in vars(value):
            return ["yours", vars(value)["_mirrors"]]
        self._own[id(value)] = value
        if isinstance(value, type) and issubclass(value, Exception):
            base = next(base for base in value.__bases__ if issubclass(base, Exception))
            return ["error class", id(value), value.__name__, value.__module__, self._pack(base)]
        return ["coroutine" if type(value).__name__ == "coroutine" else "handle", id(value), type(value).__name__]

    def _unpack(self, packed: Any) -> Any:
        if isinstance(packed, dict):
            raise TypeError
        if not isinstance(packed, list):
            return packed
        form, body, *rest = packed
        if form in _CONTAINERS:
            return _CONTAINERS[form](body if rest else map(self._unpack, body))
        if form == "dict":
            return {self._unpack(key): self._unpack(entry) for key, entry in body}
        if form == "int":
            return int(body, 16)
        if form == "bytes":
            return bytes.fromhex(body)
        if form == "value":
            return getattr(__import__(_VALUES[body][0]), body)(*self._unpack(rest[0]))
        if form == "namedtuple":
            return __import__("collections").namedtuple("Result", body, rename=True)(*map(self._unpack, rest[0]))
        if form == "array":
            return __import__("numpy").array(self._unpack(body), dtype=rest[0])
        return self._unpack_object(form, body, rest)

    def _unpack_object(self, form: str, body: Any, rest: list[Any]) -> Any:
        if form == "yours":
            return self._own[body]
        if form == "builtin" and _may_cross(kind := getattr(builtins, body)):
            return kind
        if form == "error":
            kind = _error_class(self._unpack(body))
            error = kind.__new__(kind)  # Its own constructor may want other arguments.
            error.args = self._unpack(rest[0])
            vars(error).update((name, value) for name, value in self._unpack(rest[1]).items() if name[0] != "_")
            return error
        if form == "error class" and body not in self._theirs:
            name, module, base = rest
            known = getattr(sys.modules.get(module), name, None) if module in _ERROR_MODULES else self.own_class(name)
            self._theirs[body] = known or type(name, (_error_class(self._unpack(base)),), {"_mirrors": body})
        handle = self._theirs.setdefault(body, Handle(self, body, rest[0]))  # One for each object, so `is` works.
        return self._awaited(handle) if form == "coroutine" else handle

    async def _awaited(self, coroutine: Handle) -> Any:
        return self.ask("await", coroutine)


def _is_flat(values: Any) -> bool:
    """Whether JSON can take them as they are, which is many times quicker for a million numbers."""
    kinds = set(map(type, values))
    if int in kinds:
        return kinds <= {int, float, bool} and -1e300 < min(values) <= max(values) < 1e300
    return kinds <= {str, float, bool}


def _is_class_of(value: Any, module: str | None) -> bool:
    return isinstance(value, type) and value.__module__ == module


def _may_cross(kind: Any) -> bool:
    """Never `type`, `eval` or `SystemExit`."""
    return kind in (int, float, str, bool, *_CONTAINERS.values(), dict) or issubclass(kind, Exception)


def _error_class(kind: Any) -> type[Exception]:
    if not issubclass(kind, Exception):
        raise TypeError
    return kind  # type: ignore[no-any-return]


def _update(given: Any, now: Any) -> None:
    """An argument may have been changed in place, and so may what it holds."""
    if type(given) is not type(now) and not (isinstance(given, dict) and isinstance(now, dict)):
        return
    if isinstance(given, list):
        given[:] = now if _is_flat(now) else _kept(given, now)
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
