"""The sandbox's Python, with our own modules compiled for it, and the packages that we lend it."""

import json
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from importlib.metadata import distribution
from pathlib import Path

from rewardserve.errors import SetupError

PACKAGES = "/packages"
# EvalPlus's tests import NumPy, and pytest's files need pytest.
_LENT = {"numpy": ["numpy"], "pytest": ["pytest", "pluggy", "iniconfig", "packaging", "pygments"]}
# Each after those that it imports.
_LINK = ("handle", "packing", "link")
_EXAMINER = (*_LINK, "confinement", "suite", "extraction", "names", "runner", "solutions", "examiner")
_SOLVER = (*_LINK, "solver")

LOADER = """
import marshal, os, sys
del sys.path[0]  # The working folder, where the code can write.
left, data = int(os.read(0, 12)), b""
while len(data) < left:
    data += os.read(0, left - len(data)) or sys.exit()
for name, code in marshal.loads(data):
    module = sys.modules[name] = type(sys)(name)
    exec(code, vars(module))
module.main()
"""
_COMPILER = """
import importlib.util, json, marshal, sys
programs, packages = json.load(sys.stdin)
compiled = [[(name, compile(source, name, "exec")) for name, source in modules] for modules in programs]
lacking = [name for name in packages if not importlib.util.find_spec(name)]
print(json.dumps([sys.version_info[:3], lacking, *(marshal.dumps(modules).hex() for modules in compiled)]))
"""


class Interpreter:
    def __init__(self, path: str) -> None:
        self.path = path
        job = json.dumps([[_sources(_EXAMINER), _sources(_SOLVER)], list(_LENT)])
        try:
            done = subprocess.run([path, "-I", "-c", _COMPILER], input=job, capture_output=True, text=True, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise SetupError(
                f"the sandbox's {path} does not run, or is older than Python 3.10: {type(error).__name__}"
            ) from None
        version, lacking, examiner, solver = json.loads(done.stdout)
        # What `LOADER` reads first. Compiling it anew would take longer than most tests.
        self.examiner = _framed(examiner)
        self.solver = _framed(solver)
        if tuple(version[:2]) != sys.version_info[:2]:  # NumPy is built for one version.
            lacking = [name for name in lacking if name != "numpy"]
        names = [name for package in lacking for name in _LENT[package]]
        self.versions = [str(version), *(distribution(name).version for name in names)]
        self._copies: tempfile.TemporaryDirectory[str] | None = None
        self.lent = [self._readable(folder) for name in names for folder in _installed(name)]

    def _readable(self, path: Path) -> Path:
        """Under root the sandbox runs as nobody, who cannot enter /root."""
        if os.geteuid() or all(parent.stat().st_mode & stat.S_IXOTH for parent in path.parents):
            return path
        self._copies = self._copies or tempfile.TemporaryDirectory(prefix="rewardserve-")
        Path(self._copies.name).chmod(0o755)
        copy = shutil.copytree if path.is_dir() else shutil.copy
        return Path(copy(path, Path(self._copies.name, path.name)))


def _sources(modules: tuple[str, ...]) -> list[tuple[str, str]]:
    folder = Path(__file__).with_name("inside")
    return [(f"{__package__}.inside.{name}", (folder / f"{name}.py").read_text("utf-8")) for name in modules]


def _framed(hexadecimal: str) -> bytes:
    """The bytes, after their length in the 12 characters that `LOADER` reads first."""
    data = bytes.fromhex(hexadecimal)
    return b"%12d" % len(data) + data


def _installed(name: str) -> list[Path]:
    package = distribution(name)
    tops = {file.parts[0] for file in package.files or []} - {"..", "__pycache__"}
    return [Path(str(package.locate_file(top))).resolve() for top in sorted(tops)]
