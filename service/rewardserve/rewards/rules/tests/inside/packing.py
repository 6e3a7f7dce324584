"""Values as JSON. Any other object stays in its process, and the other side gets a handle to it."""

import builtins
import sys
from collections.abc import Callable
from typing import Any

from rewardserve.rewards.rules.tests.inside.handle import Handle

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


class Packer:
    def __init__(self) -> None:
        self.scope: dict[str, Any] = {}
        """Holds this side's copies of the setup's classes."""
        self._own: dict[int, Any] = {}
        """The objects that the other side has handles to, by their ids."""
        self._theirs: dict[int, Any] = {}
        """The handles and error classes that stand for the other side's objects."""

    def ask(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any:
        """What a handle does."""
        raise NotImplementedError

    def has_handed_over(self, value: Any) -> bool:
        return id(value) in self._own

    def own_class(self, name: str) -> type | None:
        kind = self.scope.get(name)
        if type(kind) is not Handle and _is_class_of(kind, self.scope.get("__name__")):
            return kind
        return None

    def pack(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (str, bool, float) or (kind is int and value.bit_length() < 64):
            return value
        if kind is Handle:
            return ["yours", value._number]
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            return ["namedtuple", list(value._fields), [self.pack(entry) for entry in value]]
        if kind.__name__ in _VALUES:
            module, arguments_of = _VALUES[kind.__name__]
            if kind.__module__.partition(".")[0] == module:
                return ["value", kind.__name__, self.pack(arguments_of(value))]
        if kind.__module__ == "numpy" and hasattr(value, "tolist") and not isinstance(value, type):
            if value.shape:
                return ["array", self.pack(value.tolist()), value.dtype.str]
            return self.pack(value.item())
        for name, container in _CONTAINERS.items():
            if isinstance(value, container):
                if is_flat(value):
                    return [name, list(value), "flat"]
                return [name, list(map(self.pack, value))]
        if isinstance(value, dict):
            return ["dict", [[self.pack(key), self.pack(entry)] for key, entry in value.items()]]
        if isinstance(value, int):
            return ["int", hex(value)]  # Python refuses to write a long one in decimal.
        if isinstance(value, str | float):
            return value
        if isinstance(value, bytes):
            return ["bytes", value.hex()]
        return self._pack_object(value)

    def _pack_object(self, value: Any) -> list[Any]:
        if isinstance(value, Exception):
            return ["error", self.pack(type(value)), self.pack(value.args), self.pack(vars(value))]
        if isinstance(value, type) and value.__module__ == "builtins" and _may_cross(value):
            return ["builtin", value.__name__]
        if isinstance(value, type) and "_mirrors" in vars(value):
            return ["yours", vars(value)["_mirrors"]]
        self._own[id(value)] = value
        if isinstance(value, type) and issubclass(value, Exception):
            base = next(base for base in value.__bases__ if issubclass(base, Exception))
            return ["error class", id(value), value.__name__, value.__module__, self.pack(base)]
        class_name = type(value).__name__
        if class_name == "coroutine":
            return ["coroutine", id(value), class_name]
        return ["handle", id(value), class_name]

    def unpack(self, packed: Any) -> Any:
        if isinstance(packed, dict):
            raise TypeError
        if not isinstance(packed, list):
            return packed
        form, body, *rest = packed
        if form in _CONTAINERS:
            if rest:  # Only a flat container has a third part.
                return _CONTAINERS[form](body)
            return _CONTAINERS[form](map(self.unpack, body))
        if form == "dict":
            return {self.unpack(key): self.unpack(entry) for key, entry in body}
        if form == "int":
            return int(body, 16)
        if form == "bytes":
            return bytes.fromhex(body)
        if form == "value":
            module, _ = _VALUES[body]
            kind = getattr(__import__(module), body)
            return kind(*self.unpack(rest[0]))
        if form == "namedtuple":
            kind = __import__("collections").namedtuple("Result", body, rename=True)
            return kind(*map(self.unpack, rest[0]))
        if form == "array":
            return __import__("numpy").array(self.unpack(body), dtype=rest[0])
        return self._unpack_object(form, body, rest)

    def _unpack_object(self, form: str, body: Any, rest: list[Any]) -> Any:
        if form == "yours":
            return self._own[body]
        if form == "builtin":
            kind = getattr(builtins, body)
            if _may_cross(kind):
                return kind
        if form == "error":
            kind = _error_class(self.unpack(body))
            error = kind.__new__(kind)  # Its own constructor may want other arguments.
            error.args = self.unpack(rest[0])
            vars(error).update((name, value) for name, value in self.unpack(rest[1]).items() if name[0] != "_")
            return error
        if form == "error class" and body not in self._theirs:
            name, module, base = rest
            known = self._known_error(name, module)
            mirror = known or type(name, (_error_class(self.unpack(base)),), {"_mirrors": body})
            self._theirs[body] = _error_class(mirror)  # The other side chose the name, and must get nothing else by it.
        handle = self._theirs.setdefault(body, Handle(self, body, rest[0]))  # One for each object, so `is` works.
        return self._awaited(handle) if form == "coroutine" else handle

    def _known_error(self, name: str, module: str) -> Any:
        """This side's class of that name, from the standard library or the setup, if it has one."""
        if module in _ERROR_MODULES:
            return getattr(sys.modules.get(module), name, None)
        return self.own_class(name)

    async def _awaited(self, coroutine: Handle) -> Any:
        return self.ask("await", coroutine)


def is_flat(values: Any) -> bool:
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
