"""Runs a test that is written in Python: its statements, and then the tests that it only defines."""

import builtins
import sys
from collections.abc import Callable, Iterable
from types import CoroutineType, FunctionType, ModuleType
from typing import Any

from rewardserve.rewards.rules.tests.inside.handle import Handle
from rewardserve.rewards.rules.tests.inside.names import Names, Script
from rewardserve.rewards.rules.tests.inside.suite import Unusable

Lookup = Callable[[str], Any]
"""Gives what the solution has under a name."""

MODULE = "__main__"
_PYTEST_OPTIONS = "--assert=plain --noconftest --config-file=/dev/null --rootdir=/ --capture=sys -x --tb=no"
_PYTEST_OPTIONS += " -p no:cacheprovider -p no:faulthandler -p no:warnings --basetemp=/tmp/pytest"


class _Builtins(dict[str, Any]):
    """A test's last resort for a name. The solution is loaded once the test first needs it."""

    def __init__(self, theirs: set[str], lookup: Lookup) -> None:
        super().__init__({name: value for name, value in vars(builtins).items() if name not in theirs})
        self._theirs, self._lookup = theirs, lookup

    def __missing__(self, name: str) -> Any:
        if name not in self._theirs:
            raise KeyError(name)
        return self._lookup(name)


class _Solution(ModuleType):
    """What `import solution` gives. With a star it gives nothing, since the solution's names are there already."""

    def __init__(self, wanted: set[str], lookup: Lookup) -> None:
        super().__init__("solution")
        self.__all__: list[str] = []
        self._wanted, self._lookup = wanted, lookup

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name not in self._wanted:  # pytest asks every object for its marks.
            raise AttributeError(name)
        return self._lookup(name)


def run_script(script: Script, names: Names, lookup: Lookup, candidate: Callable[[], Any]) -> None:
    """Raises unless the test passes."""
    module = sys.modules[MODULE] = ModuleType(MODULE)
    scope = vars(module)
    solution = sys.modules["solution"] = _Solution(names.wanted, lookup)
    scope |= names.trusted(script) | {"__builtins__": _Builtins(names.theirs, lookup), "__file__": "/test.py"}
    if "solution" in script.owners:
        scope["solution"] = solution
    _mute_runners()
    exec(names.setup.code, scope)
    try:
        exec(script.code, scope)
    except SystemExit as stop:
        if stop.code:
            raise AssertionError from None
    if script.has_uncalled_check:
        scope["check"](candidate())
    defined = {name: value for name, value in scope.items() if type(value) is not Handle and _is_defined_here(value)}
    _run_defined_tests(module, defined, script.uses_pytest)


def _run_defined_tests(module: ModuleType, defined: dict[str, Any], uses_pytest: bool) -> None:
    functions = [
        value for name, value in defined.items() if name.startswith("test") and isinstance(value, FunctionType)
    ]
    cases = _unittest_cases(defined.values())
    if uses_pytest and (cases or any(name.lower().startswith("test") for name in defined)):
        _run_with_pytest(module)
        return
    for function in functions:
        if not _required_arguments(function):  # Otherwise it is a helper, which the test has called.
            _finish(function())
    if cases:
        _run_cases(cases)


def _mute_runners() -> None:
    """Their `main` reads the command line and exits. We run the tests ourselves."""
    for name in ("unittest", "pytest"):
        if name in sys.modules:
            vars(sys.modules[name])["main"] = lambda *_, **__: 0


def _is_defined_here(value: Any) -> bool:
    return getattr(value, "__module__", None) == MODULE


def _required_arguments(function: FunctionType) -> int:
    return function.__code__.co_argcount - len(function.__defaults__ or ())


def _finish(result: Any) -> None:
    if isinstance(result, CoroutineType):
        __import__("asyncio").run(result)
    elif hasattr(result, "__next__") and type(result) is not Handle:
        list(result)
    assert result is not False, "the test returned False"


def _unittest_cases(values: Iterable[Any]) -> list[Any]:
    unittest = sys.modules.get("unittest")
    if not unittest:
        return []
    cases = [value for value in values if isinstance(value, type) and issubclass(value, unittest.TestCase)]
    for case in cases:
        if not issubclass(case, unittest.IsolatedAsyncioTestCase):
            _await_methods(case)
    return cases


def _run_cases(cases: list[Any]) -> None:
    import unittest

    result = unittest.TestResult()
    result.failfast = True
    unittest.TestSuite(map(unittest.defaultTestLoader.loadTestsFromTestCase, cases)).run(result)
    assert result.wasSuccessful()


def _await_methods(case: type) -> None:
    """unittest would pass an async test without running it."""
    for name, method in list(vars(case).items()):
        if name.startswith("test") and __import__("inspect").iscoroutinefunction(method):
            setattr(case, name, lambda self, method=method: _finish(method(self)))


def _run_with_pytest(module: ModuleType) -> None:
    """The file exists only in memory, where the solution cannot read it."""
    import inspect
    from pathlib import Path

    import pytest
    from _pytest.config import main  # `pytest.main` is muted.

    faults: list[str] = []

    class InMemory(pytest.Module):
        def _getobj(self) -> ModuleType:
            return module

    class Plugin:
        def pytest_collection(self, session: pytest.Session) -> bool:
            session.items = list(session.genitems(InMemory.from_parent(session, path=Path("/test.py"))))
            session.testscollected = len(session.items)
            return True

        def pytest_exception_interact(self, call: pytest.CallInfo[Any]) -> None:
            if call.excinfo and (call.when == "collect" or call.excinfo.errisinstance(pytest.FixtureLookupError)):
                faults.append(getattr(call.excinfo.value, "argname", None) or call.excinfo.exconly())

        @pytest.hookimpl(tryfirst=True)
        def pytest_pycollect_makeitem(self, obj: object) -> list[Any] | None:
            return [] if type(obj) is Handle else None

        @pytest.hookimpl(tryfirst=True)
        def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool:
            wanted = inspect.signature(pyfuncitem.obj).parameters
            _finish(pyfuncitem.obj(**{name: value for name, value in pyfuncitem.funcargs.items() if name in wanted}))
            return True

    status = main(_PYTEST_OPTIONS.split(), plugins=[Plugin()])
    if faults:
        raise Unusable(f"pytest cannot collect its tests, or lacks a fixture: {faults[0]}")
    assert status in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
