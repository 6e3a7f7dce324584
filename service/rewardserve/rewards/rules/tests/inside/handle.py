"""An object that stays in the other process, and what can be done with it from here."""

import builtins
import operator
from collections.abc import Callable
from typing import Any, Protocol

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


class Owner(Protocol):
    def ask(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any: ...

    def own_class(self, name: str) -> type | None: ...


class Handle:
    """An object on the other side. It never equals a plain value."""

    __slots__ = ("_class_name", "_link", "_number")
    _link: Owner
    _number: int
    _class_name: str

    def __init__(self, link: Owner, number: int, class_name: str) -> None:
        # This class's own __setattr__ would send them to the other side.
        object.__setattr__(self, "_link", link)
        object.__setattr__(self, "_number", number)
        object.__setattr__(self, "_class_name", class_name)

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
