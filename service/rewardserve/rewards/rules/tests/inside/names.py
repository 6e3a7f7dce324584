"""Which of a test's names the solution defines. It must never define a name that the test checks it with."""

import ast
import builtins
import re
import symtable
import sys
from collections.abc import Iterator
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from rewardserve.rewards.rules.tests.inside.extraction import (
    bound_names,
    parsed,
    parsed_starter,
    starter_code,
    used_names,
)
from rewardserve.rewards.rules.tests.inside.suite import Call, Suite, Unusable

# Many sets' tests use these, and count on the solution to have imported them.
_ALIASES = {"np": "numpy", "pd": "pandas", "nx": "networkx", "sp": "sympy", "plt": "matplotlib.pyplot"}
_ALIASES |= {name: name for name in ("numpy", "pandas", "scipy", "sympy", "sklearn", "torch", "tensorflow", "jax")}
_ALIASES |= {"tf": "tensorflow", "jnp": "jax.numpy", "npt": "numpy.testing", "mock": "unittest.mock"}
_LIBRARY = {
    **dict.fromkeys(["isclose", "fabs", "inf", "nan", "pi", "sqrt", "floor", "ceil"], "math"),
    **dict.fromkeys(["Counter", "OrderedDict", "defaultdict", "deque"], "collections"),
    **dict.fromkeys(["List", "Dict", "Set", "Tuple", "Optional", "Union", "Any", "Callable"], "typing"),
    "deepcopy": "copy",
    "Decimal": "decimal",
    "Fraction": "fractions",
    "TestCase": "unittest",
    "approx": "pytest",
    "allclose": "numpy",
    "array_equal": "numpy",
}
# LeetCode's starter code counts on these, as do APPS's and LiveCodeBench's own graders.
_STARRED = ("typing", "math", "itertools", "functools", "collections", "heapq", "bisect")
_FOR_CALLS = [
    *(f"from {name} import *" for name in _STARRED),
    "import bisect, collections, functools, heapq, itertools, math, random, re, string, sys",
    "from builtins import pow",
]
# Even without importing it, a file needs pytest for fixtures, hooks and plain classes.
_PYTEST = re.compile(
    r"\bpytest\b|^class Test\w*(\(\)|\(object\))?:|^def (setup|teardown)_|^def test\w*\((capsys|tmp_path|monkeypatch)",
    re.MULTILINE,
)
_CHECKS = re.compile(r"assert|raise|fail|exit|\bcheck", re.IGNORECASE)
_NO_ENTRY_POINT = r"_.*|main|test(_.*)?|check"


class Script:
    """A test in Python, or the setup."""

    def __init__(self, source: str, title: str) -> None:
        self.source = source
        self.title = title
        try:
            self.tree = ast.parse(source)
            self.code = compile(self.tree, "<test>", "exec")
            table = symtable.symtable(source, "<test>", "exec")
        except (SyntaxError, ValueError, RecursionError) as error:
            raise Unusable(f"{title} does not run: {error}") from None
        symbols = table.get_symbols()
        self.bound = {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
        self.free = set(_global_names(table)) - self.bound
        self.uses_pytest = bool(_PYTEST.search(source))
        self._nodes = list(_outside_data(self.tree))

    @cached_property
    def has_check(self) -> bool:
        """HumanEval's form: `def check(candidate)`."""
        functions = (statement for statement in self.tree.body if isinstance(statement, ast.FunctionDef))
        return any(function.name == "check" and len(function.args.args) == 1 for function in functions)

    @cached_property
    def has_uncalled_check(self) -> bool:
        return self.has_check and not self.first_called({"check"})

    @cached_property
    def owners(self) -> set[str]:
        """The names that stand before a dot."""
        return {getattr(node.value, "id", "") for node in self._nodes if isinstance(node, ast.Attribute)}

    @cached_property
    def from_solution(self) -> set[str]:
        """The names that it takes from the module `solution`."""
        names: set[str] = set()
        for node in self._nodes:
            if isinstance(node, ast.ImportFrom) and node.module == "solution":
                names.update(alias.name for alias in node.names if alias.name != "*")
        modules = {*re.findall(r"import solution as (\w+)", self.source), "solution"}
        if "solution" in self.bound and not re.search(r"import solution\b", self.source):
            return names  # As in `solution = Solution()`.
        members = (node for node in self._nodes if isinstance(node, ast.Attribute))
        return names | {node.attr for node in members if getattr(node.value, "id", "") in modules}

    @property
    def imported(self) -> Iterator[str]:
        """The modules that it cannot do without."""
        tries = [node for node in self._nodes if isinstance(node, ast.Try)]
        optional = {id(statement) for node in tries for statement in node.body}
        for node in self._nodes:
            if isinstance(node, ast.Import) and id(node) not in optional:
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and id(node) not in optional:
                yield "." * node.level + (node.module or "")
        if self.uses_pytest:
            yield "pytest"

    def first_called(self, names: set[str]) -> str | None:
        """Of `abs(sum(1, 2) - 3)` that is sum: a call's arguments come before it."""
        calls = [node for node in self._nodes if isinstance(node, ast.Call) and getattr(node.func, "id", "") in names]
        if not calls:
            return None
        first = min(calls, key=lambda call: (call.end_lineno, call.end_col_offset))
        return getattr(first.func, "id", None)


class Names:
    def __init__(self, suite: Suite, prompt: str) -> None:
        self.scripts = {
            number: Script(test, f"test {number}") for number, test in enumerate(suite.tests) if isinstance(test, str)
        }
        self._has_calls = any(isinstance(test, Call) for test in suite.tests)
        has_check = any(script.has_check for script in self.scripts.values())
        self.starter = ""
        if self.scripts or self._has_calls:
            self.starter = starter_code(suite.starter or prompt)
        self.entry_point = suite.entry_point
        self._helpers: list[ast.stmt] = []
        if has_check and self.starter:
            self._take_helpers()
        self.setup = Script("\n".join([*map(ast.unparse, self._helpers), suite.setup]), "its setup")
        self._modules = self._unimported_modules()
        self.guessed: str | None = None
        """A built-in that is taken for the solution's name, since the tests name nothing else."""
        self.theirs = self._solutions_names(prompt)
        self.wanted = self.theirs.union(*(script.from_solution for script in (self.setup, *self.scripts.values())))
        """What the solution should define."""
        if self.entry_point or self._has_calls or (has_check and not self.wanted):
            self.wanted.add(self.entry_point or "Solution")
        for script in self.scripts.values():
            if not _CHECKS.search(script.source + suite.setup):
                raise Unusable(f"{script.title} checks nothing: it has no assert")

    def trusted(self, script: Script) -> dict[str, Any]:
        """The modules, and their members, that a test uses without importing them."""
        try:
            for module in (*self.setup.imported, *script.imported):
                if module != "solution":
                    import_module(module)
            free = (script.free | self.setup.free) - self.theirs
            modules = {name: _ALIASES.get(name, name) for name in free & self._modules}
            members = {name: getattr(import_module(_LIBRARY[name]), name) for name in free & _LIBRARY.keys()}
            return members | {name: import_module(module) for name, module in modules.items()}
        except (ImportError, TypeError) as error:
            raise Unusable(f"{script.title} does not run: {error}") from None

    @cached_property
    def prelude(self) -> list[str]:
        """What the solution may count on. The rest of the setup could give the answers away."""
        shown = list(self._helpers)
        for statement in self.setup.tree.body[len(self._helpers) :]:
            if isinstance(statement, ast.Import | ast.ImportFrom) or _is_data_class(statement):
                shown.append(statement)
        for script in self.scripts.values():
            shown += filter(_is_node_class, script.tree.body)
        statements = list(dict.fromkeys(map(ast.unparse, shown)))
        if self._has_calls:
            return _FOR_CALLS + statements
        return statements

    def _take_helpers(self) -> None:
        """HumanEval's prompts define helpers that its tests rely on, and then begin the function."""
        tree = parsed_starter(self.starter)
        if tree:
            self.entry_point = self.entry_point or min(bound_names(tree.body[-1]))
            self._helpers = [statement for statement in tree.body if self.entry_point not in bound_names(statement)]

    def _unimported_modules(self) -> set[str]:
        scripts = [self.setup, *self.scripts.values()]
        owners = {name for script in scripts for name in script.owners & script.free} - {"solution"}
        return {name for name in owners if name in sys.stdlib_module_names or name in _ALIASES or find_spec(name)}

    def _solutions_names(self, prompt: str) -> set[str]:
        scripts = list(self.scripts.values())
        free = set().union(self.setup.free, *(script.free for script in scripts)) - self.setup.bound
        free = {name for name in free - self._modules if not name.startswith("__")}
        known = free & {*vars(builtins), *_LIBRARY}
        asked_for = {self.entry_point, *re.findall(r"\b(?:def|class|named|called) `?(\w+)", prompt)}
        theirs = (free - known) | (known & asked_for)
        if theirs or any(script.from_solution or script.has_uncalled_check for script in scripts):
            return theirs
        for script in scripts:
            self.guessed = script.first_called(known)
            if self.guessed:
                return {self.guessed}
        return set()


def guess_entry_point(code: str) -> str:
    """The last public function that the code's other functions do not call."""
    tree = parsed(code)
    body = tree.body if tree else []
    for statement in body:
        if isinstance(statement, ast.ClassDef) and statement.name == "Solution":
            body = statement.body
            break
    functions = [statement for statement in body if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef)]
    public = [function for function in functions if not re.fullmatch(_NO_ENTRY_POINT, function.name)]
    candidates = public or functions
    called: set[str] = set()
    for function in candidates:
        called |= _names_and_members(function) - {function.name}
    uncalled = [function.name for function in candidates if function.name not in called]
    return uncalled[-1] if uncalled else "solution"


def _names_and_members(tree: ast.AST) -> set[str]:
    return used_names(tree) | {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}


def _is_data_class(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.ClassDef) and not re.search("(?i)test|solution|reference", statement.name)


def _is_node_class(statement: ast.stmt) -> bool:
    """Such as the ListNode that a test file defines, and that the solution has to build."""
    return isinstance(statement, ast.ClassDef) and statement.name.endswith("Node")


def _global_names(table: symtable.SymbolTable) -> Iterator[str]:
    for symbol in table.get_symbols():
        if symbol.is_referenced() and symbol.is_global():
            yield symbol.get_name()
    for child in table.get_children():
        yield from _global_names(child)


def _outside_data(node: ast.AST) -> Iterator[ast.AST]:
    """As ast.walk, without the constants, of which a test may have millions."""
    waiting = [node]
    while waiting:
        node = waiting.pop()
        yield node
        waiting += [child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.Constant | ast.Load)]
