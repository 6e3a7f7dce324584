"""Does every call get its own right score under a burst, through faults and swaps, and when processes die?

All of it is on loopback, with tiny random models. Each check fails with a message, or prints what it measured.
"""

import argparse
import asyncio
import itertools
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.checks import Item, plain_scores, require, require_right, rollouts
from benchmarks.load import post_all
from benchmarks.models import tiny_checkpoint
from benchmarks.server import running
from benchmarks.soak import soak
from rewardserve.client import AsyncClient, Client


def total(url: str, name: str, **labels: str) -> float:
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics", timeout=60, trust_env=False).text)
    samples = (each for family in families for each in family.samples if each.name == f"rewardserve_{name}")
    return sum(each.value for each in samples if each.labels.items() >= labels.items())


def one_by_one(url: str, items: list[Item], callers: int, victims: Sequence[psutil.Process] = ()) -> list[float | None]:
    """The victims are killed in turn, as the first half of the calls is answered."""
    kills = {place * len(items) // (2 * len(victims)): victim for place, victim in enumerate(victims, start=1)}
    answered = itertools.count(1)

    async def score(client: AsyncClient, item: Item) -> float | None:
        result = await client.score_items([item])
        if victim := kills.get(next(answered)):
            victim.kill()
        return result.scores[0]

    async def all_at_once() -> list[float | None]:
        async with AsyncClient(url, connections=callers, deadline=180) as client:
            return await asyncio.gather(*(score(client, item) for item in items))

    return asyncio.run(all_at_once())


def burst(connections: int, fronts: int) -> None:
    items, path = rollouts(max(connections, 2000)), tiny_checkpoint()
    expected, command = plain_scores(path, items), ["rewardserve", "serve", path, "--device", "cpu", "--fronts", fronts]
    with running(*command, "--queue-tokens", 4096) as server:
        began, victims = time.perf_counter(), server.logged_pids(r"front \d+ is open")
        scores = one_by_one(server.url, items[:2000], 2000, list(map(psutil.Process, victims)))
        require_right(scores, expected[:2000])
        require(refused := total(server.url, "requests_total", status="503"), "the queue was never full")
        print(f"2,000 calls at a queue of 62, and {len(victims)} fronts killed:", end=" ")
        print(f"all right in {time.perf_counter() - began:.1f} s, {refused:.0f} refusals")
    with running(*command) as server:
        timing = post_all(f"{server.url}/score", items, callers=connections)
        require_right([reply["scores"][0] for reply in timing.replies], expected)
        print(f"{connections:,} connections, no retry:", end=" ")
        print(f"all right in {timing.seconds:.1f} s, at {server.memory_mb():.0f} MB")


def cluster(fronts: int) -> None:
    items, path = rollouts(512), tiny_checkpoint()
    expected = plain_scores(path, items)

    def hit_rate(url: str) -> float:
        require_right(one_by_one(url, items, callers=16), expected)
        return 1 - total(url, "computed_tokens_total") / total(url, "input_tokens_total")

    with running("rewardserve", "serve", path, "--device", "cpu") as server:
        single = hit_rate(server.url)
    options = ["--device", "cpu", "--replicas", 2, "--fronts", fronts]
    with _local_ray(), running("rewardserve", "serve", f"live={path}", *options) as server:
        _until(lambda: httpx.get(f"{server.url}/ready", timeout=60, trust_env=False).status_code == 200)
        _until(lambda: total(server.url, "alive") == 2)
        shared = hit_rate(server.url)
        require(shared >= 0.9 * single, f"the hit rate is {shared:.1%}, and one server's is {single:.1%}")
        Client(server.url).reload("live")
        require(total(server.url, "requests_total", route="/models/{name}/reload") == 2, "a replica did not reload")
        children = psutil.Process().children(recursive=True)
        killed, spared = (each for each in children if "rewardserve:Replica" in " ".join(each.cmdline()))
        orphans = killed.children(recursive=True)
        require_right(one_by_one(server.url, items * 2, 64, [killed]), expected * 2)
        require(not any(map(_runs, orphans)), "a killed replica left processes behind")
        # Its engine has the most memory. Ray must notice that, and replace the whole replica.
        max(spared.children(recursive=True), key=lambda process: process.memory_info().rss).kill()
        require_right(one_by_one(server.url, items, 64), expected)
        _until(lambda: not _runs(spared))
    print(f"cache hit rate: {shared:.1%} on two replicas, {single:.1%} on one server")
    print("no call was lost to a killed replica, or to a killed engine")


@contextmanager
def _local_ray() -> Iterator[None]:
    """A cluster that stays on loopback. Without a bootstrap file in its home, Ray asks cloud metadata services."""
    private = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    private["RAY_worker_niceness"] = "0"  # By default Ray's workers give way to anything else on the machine.
    with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, private, HOME=home):
        import ray  # Only now, since it reads those variables as it is imported.

        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        started: Any = ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=2**27)
        os.environ["RAY_ADDRESS"] = started.address_info["gcs_address"]
        try:
            yield
        finally:
            ray.shutdown()


def _runs(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _until(condition: Callable[[], bool]) -> None:
    for tries in itertools.takewhile(lambda _: not condition(), itertools.count()):
        require(tries < 300, "the replicas did not start, or were not replaced")
        time.sleep(0.5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stress", description=__doc__)
    parser.add_argument("check", choices=["burst", "soak", "cluster"])
    parser.add_argument("--connections", type=int, default=8192, help="in the second half of the burst")
    parser.add_argument("--seconds", type=float, default=600, help="how long the soak lasts, apart from its swaps")
    parser.add_argument("--fronts", type=int, default=2, help="for each server")
    flags = parser.parse_args()
    checks: dict[str, Callable[[int], None]] = {
        "burst": partial(burst, flags.connections),
        "soak": partial(soak, flags.seconds),
        "cluster": cluster,
    }
    checks[flags.check](flags.fronts)
