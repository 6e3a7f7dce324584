"""A small HTTP load driver. It shares the machine with the server, so it does as little as it can."""

import asyncio
import re
import resource
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import orjson


@dataclass
class Timing:
    seconds: float
    latencies: list[float]
    replies: list[Any]

    def percentile_ms(self, percent: float) -> float:
        return 1000 * float(np.percentile(self.latencies, percent))

    def __add__(self, other: "Timing") -> "Timing":
        return Timing(self.seconds + other.seconds, self.latencies + other.latencies, self.replies + other.replies)


def post_all(url: str, bodies: Sequence[object], callers: int = 1) -> Timing:
    """Each caller has one connection, and sends the next body as soon as it has its answer."""
    return post_chains(url, [[body] for body in bodies], callers)


def post_chains(url: str, chains: Sequence[Sequence[object]], callers: int) -> Timing:
    """A chain's bodies are sent in order, by one caller. The replies are in the order of all the bodies."""
    target = urlsplit(url)
    head = f"POST {target.path} HTTP/1.1\r\nHost: {target.netloc}\r\nContent-Type: application/json\r\n".encode()
    requests = [
        [b"%sContent-Length: %d\r\n\r\n%s" % (head, len(body), body) for body in map(orjson.dumps, chain)]
        for chain in chains
    ]
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    replies: list[list[bytes]] = [[] for _ in chains]
    waiting, latencies = zip(requests, replies, strict=True), []

    async def call() -> None:
        reader, writer = await asyncio.open_connection(target.hostname, target.port)
        for chain, answers in waiting:
            for request in chain:
                began = time.perf_counter()
                writer.write(request)
                headers = await reader.readuntil(b"\r\n\r\n")
                [length] = re.findall(rb"(?i)content-length: (\d+)", headers)
                answers.append(await reader.readexactly(int(length)))
                latencies.append(time.perf_counter() - began)
                if not headers.startswith(b"HTTP/1.1 200"):
                    raise RuntimeError(f"{url}: {answers[-1]!r}")
        writer.close()

    async def call_all() -> float:
        began = time.perf_counter()
        await asyncio.gather(*(call() for _ in range(callers)))
        return time.perf_counter() - began

    return Timing(asyncio.run(call_all()), latencies, [orjson.loads(each) for answers in replies for each in answers])
