"""Minutes of mixed traffic through out-of-memory errors, swaps, and killed fronts, rule workers and sandboxes."""

import asyncio
import itertools
import os
import random
import socket
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import orjson
import psutil

from benchmarks.checks import Item, plain_scores, require, require_right, rollouts
from benchmarks.models import tiny_checkpoint
from benchmarks.server import Server, running
from rewardserve.client import AsyncClient, Result, Unavailable

_CONFIG = """
rewards.live = {{ path = "{link}", default = true }}
rewards.exact = {{ type = "exact", workers = 2 }}
rewards.code = {{ type = "tests", workers = 1 }}
"""
# A call may still meet a process for this long after it was killed.
_DYING_SECONDS = 0.5
_PATIENCE_SECONDS = 60


class _Soak:
    """Its stages follow what has happened, and not the clock, so a slow machine only takes longer."""

    def __init__(self, server: Server, link: Path, seconds: float, fronts: int) -> None:
        self.server, self.link, self.seconds = server, link, seconds
        self.items, self.paths = rollouts(2048), [tiny_checkpoint(seed) for seed in range(4)]
        self.expected = [plain_scores(path, self.items) for path in self.paths]
        self.client = AsyncClient(server.url, deadline=0, on_error="null")  # No retry may hide a failure.
        self.needed = ["scores: exact", "scores: code", "killed: exact"]
        if fronts > 1:
            self.needed.append("killed: front")
        self.going = True
        self.versions: dict[str, int] = {}
        self.counts: Counter[str] = Counter()
        self.last_kill: dict[str, float] = {}
        self.memory: list[float] = []

    async def run(self) -> None:
        callers = [self.call_model(random.Random(seed)) for seed in range(16)]
        callers += [self.call_rule(random.Random(seed), rule) for seed, rule in enumerate(["exact", "exact", "code"])]
        await asyncio.gather(self.go_through_versions(), self.kill(), *callers)

    async def go_through_versions(self) -> None:
        for version in range(len(self.paths)):
            if version:
                await self.swap_to(version)
            await self.serve_for_a_while(version)
        await _until(lambda: all(self.counts[name] for name in self.needed), f"each of {self.needed}")
        await _until(self.memory_errors, "an out-of-memory error")
        self.going = False

    async def swap_to(self, version: int) -> None:
        self.link.unlink()
        self.link.symlink_to(Path(self.paths[version]).resolve())
        began = time.monotonic()
        async with AsyncClient(self.server.url) as patient:
            await patient.reload("live")
        print(f"swap {version} took {time.monotonic() - began:.1f} s")

    async def serve_for_a_while(self, version: int) -> None:
        """And then measures the memory of the processes that are never killed."""
        await _until(lambda: version in self.versions.values(), f"a score by version {version}")
        await asyncio.sleep(self.seconds / len(self.paths))
        lasting = [self.server.pid, *self.server.logged_pids("(?:the engine's process has started|front 0 is open)")]
        self.memory.append(sum(psutil.Process(pid).memory_info().rss for pid in lasting) / 1e6)

    def memory_errors(self) -> int:
        return self.server.log().count("OutOfMemoryError")

    async def kill(self) -> None:
        chance, kinds = random.Random(0), itertools.cycle(["front", "exact", "code"])
        while self.going:
            await asyncio.sleep(max(1.5, self.seconds / 120))
            kind = next(kinds)
            if kind == "code":  # Or else all the callers would end up with the front that is never killed.
                self.client = AsyncClient(self.server.url, deadline=0, on_error="null")
            with suppress(psutil.Error, IndexError):  # A sandbox lives only for a moment.
                victim = chance.choice(self.victims(kind))
                self.last_kill[kind] = time.monotonic()
                victim.kill()
                self.counts[f"killed: {kind}"] += 1

    def victims(self, kind: str) -> list[psutil.Process]:
        """Only the server's own descendants."""
        children = [each for each in psutil.Process(self.server.pid).children() if each.status() != "zombie"]
        if kind == "front":
            fronts = self.server.logged_pids(r"front [1-9]\d* is open")
            return [child for child in children if child.pid in fronts]
        sign = "worker_process" if kind == "exact" else "bwrap"
        tops = [child for child in children if sign in " ".join(child.cmdline()[:4])]
        return [process for top in tops for process in (top, *top.children(recursive=True))]

    async def ask(self, model: str, items: list[Any]) -> Result | None:
        """None if it was lost with a process that was killed meanwhile."""
        began = time.monotonic()
        try:
            return await self.client.score_items(items, model=model)
        except Unavailable as error:
            killed = max(self.last_kill.get(kind, 0) for kind in ("front", model))
            require(killed > began - _DYING_SECONDS, f"a call to {model} failed with no kill near: {error}")
            self.counts["lost with a kill"] += 1
            return None

    async def call_model(self, chance: random.Random) -> None:
        while self.going:
            start = chance.randrange(len(self.items) - 64)
            chosen = slice(start, start + chance.choice([1, 1, 8, 64]))
            items, sort = self.items[chosen], chance.choice(["good"] * 8 + ["bad item", "disconnect"])
            self.counts[sort] += 1
            if sort == "disconnect":
                self.leave_early(items)
                continue
            bad = [{"prompt": "w1", "completion": "\ud83d"}] if sort == "bad item" else []
            if result := await self.ask("live", items + bad):
                require(len(result.errors) == len(bad), f"{result.errors}")
                # A fingerprint that is new must be the next version's, and must keep giving that version's scores.
                version = self.versions.setdefault(result.fingerprint, len(self.versions))
                require_right(result.scores[: len(items)], self.expected[version][chosen])
                self.counts["scores"] += len(items)

    async def call_rule(self, chance: random.Random, rule: str) -> None:
        spelling, reference = ("{}", "4") if rule == "exact" else ("x = {}", "assert x == 4")
        while self.going:
            answers = chance.choices([4, 5], k=6)
            item = {"prompt": "?", "completions": list(map(spelling.format, answers)), "reference": reference}
            if result := await self.ask(rule, [item]):
                require_right(result.scores, [float(answer == 4) for answer in answers])
                self.counts[f"scores: {rule}"] += len(answers)

    def leave_early(self, items: list[Item]) -> None:
        body = orjson.dumps({"items": items})
        head = (
            f"POST /score HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        address = "127.0.0.1", urlsplit(self.server.url).port or 0
        with suppress(ConnectionError), socket.create_connection(address) as connection:
            connection.sendall(head.encode() + body)


async def _until(condition: Callable[[], object], awaited: str) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        require(time.monotonic() < deadline, f"waited {_PATIENCE_SECONDS} s in vain for {awaited}")
        await asyncio.sleep(0.1)


def soak(seconds: float, fronts: int) -> None:
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ, REWARDSERVE_FRONTS=str(fronts)):
        link, config = Path(scratch, "live"), Path(scratch, "rewards.toml")
        link.symlink_to(Path(tiny_checkpoint()).resolve())
        config.write_text(_CONFIG.format(link=link))
        options = ["--config", config, "--device", "cpu", "--cache-mb", 16]
        with running("benchmarks.short_of_memory", "serve", *options) as server:
            run = _Soak(server, link, seconds, fronts)
            asyncio.run(run.run())
            faults = run.memory_errors()
            require("still in use" not in server.log(), "old weights were not freed")
    require(run.memory[-1] < 1.1 * run.memory[1], f"memory grew: {run.memory}")
    print(f"{seconds:g} s, 3 swaps, {faults} out-of-memory errors, {dict(run.counts)}: none wrong")
    print("resident MB, before each swap and at the end:", *map(round, run.memory))
