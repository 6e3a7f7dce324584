"""A user's code as it was when its reward started. A worker that starts later must not see an edit."""

import ast
import hashlib
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name, spec_from_file_location
from pathlib import Path
from types import ModuleType

from rewardserve.errors import SetupError

_FILE_MODULE = "users_reward"
_LIBRARIES = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib")]


@dataclass(frozen=True)
class Sources(MetaPathFinder, Loader):
    """Once installed, it serves these modules' imports."""

    main: str
    folder: Path
    modules: dict[str, tuple[Path, bytes]]

    @property
    def digest(self) -> str:
        sources = sorted((name, code) for name, (_, code) in self.modules.items())
        return hashlib.sha256(repr(sources).encode()).hexdigest()

    def install(self) -> None:
        sys.path.insert(0, str(self.folder))
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in self.modules:
            return None
        path = self.modules[name][0]
        inside = [str(path.parent)] if path.stem == "__init__" else None
        return spec_from_file_location(name, path, loader=self, submodule_search_locations=inside)

    def exec_module(self, module: ModuleType) -> None:
        path, code = self.modules[module.__name__]
        exec(compile(code, path, "exec"), vars(module))


def read_sources(source: str) -> Sources:
    """A file or a module, and all that it imports, even inside functions, except from installed libraries."""
    if source.endswith(".py"):
        main = _FILE_MODULE
        file = Path(source).resolve()
        folder = file.parent
        waiting = [(main, file)]
    else:
        main = source
        folder = Path.cwd()
        waiting = list(_files_of(source, folder))
    modules: dict[str, tuple[Path, bytes]] = {}
    while waiting:
        name, path = waiting.pop()
        is_own = name.partition(".")[0] == main.partition(".")[0] or not _is_installed(path)
        if name in modules or not is_own:
            continue
        try:
            code = path.read_bytes()
        except OSError as error:
            raise SetupError(f"cannot read {path}: {error.strerror}") from None
        modules[name] = path, code
        package = name if path.stem == "__init__" else name.rpartition(".")[0]
        for imported in _imports(code, package):
            waiting += _files_of(imported, folder)
    return Sources(main, folder, modules)


def _is_installed(path: Path) -> bool:
    return "site-packages" in path.parts or "dist-packages" in path.parts or any(map(path.is_relative_to, _LIBRARIES))


def _imports(code: bytes, package: str) -> Iterator[str]:
    with suppress(SyntaxError, ValueError):  # Running it will say so.
        for node in ast.walk(ast.parse(code)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and (package or not node.level):
                with suppress(ImportError):
                    module = resolve_name("." * node.level + (node.module or ""), package)
                    yield from (f"{module}.{alias.name}" for alias in node.names)


def _files_of(module: str, folder: Path) -> Iterator[tuple[str, Path]]:
    """Its source file and those of the packages above it, found without running any."""
    name, *rest = module.split(".")
    PathFinder.invalidate_caches()
    spec = PathFinder.find_spec(name, [str(folder), *sys.path])
    if not spec and name not in sys.modules:
        spec = find_spec(name)
    while spec:
        if spec.origin and spec.origin.endswith(".py"):
            yield name, Path(spec.origin).resolve()
        if not rest or not spec.submodule_search_locations:
            return
        child = rest.pop(0)
        name = f"{name}.{child}"
        spec = PathFinder.find_spec(child, list(spec.submodule_search_locations))
