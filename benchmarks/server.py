"""A server in its own process, on a free loopback port."""

import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.request import urlopen

import psutil


@dataclass
class Server:
    url: str
    pid: int
    log_file: str

    def log(self) -> str:
        return Path(self.log_file).read_text()

    def engine_seconds(self) -> float:
        """The time that its models have spent on batches so far."""
        with urlopen(f"{self.url}/metrics") as reply:
            return sum(map(float, re.findall(rb"rewardserve_batch_seconds_sum\S* (\S+)", reply.read())))

    def processes(self) -> list[psutil.Process]:
        top = psutil.Process(self.pid)
        return [top, *top.children(recursive=True)]

    def logged_pids(self, message: str) -> list[int]:
        """Of the log's lines that match, oldest first."""
        return [int(pid) for pid in re.findall(rf'"{message}", "pid": (\d+)', self.log())]

    def memory_mb(self, field: str = "VmHWM") -> float:
        """Linux's peak resident memory, or with VmRSS, the present one, summed over its processes."""
        kilobytes = 0
        for process in self.processes():
            with suppress(OSError):  # It may have ended.
                found = re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
                kilobytes += int(found[1]) if found else 0
        return kilobytes * 1024 / 1e6


@contextmanager
def running(*arguments: object) -> Iterator[Server]:
    """Runs `python -m` with the arguments and a --port, and waits until it listens."""
    port = free_port()
    command = [sys.executable, "-m", *map(str, arguments), "--port", str(port)]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:
        server = Server(f"http://127.0.0.1:{port}", process.pid, log.name)
        try:
            while not _listens(port):
                if process.poll() is not None:
                    raise RuntimeError(server.log())
                time.sleep(0.02)
            yield server
        finally:
            process.terminate()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        return int(placeholder.getsockname()[1])


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
