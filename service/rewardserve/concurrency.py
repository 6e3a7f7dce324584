"""Awaiting several things at once, for the server and the client."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence

from rewardserve.errors import ItemError


async def together[T](works: Iterable[Awaitable[T]]) -> list[T]:
    """As asyncio.gather, except that one's failure ends the others."""
    tasks = list(map(asyncio.ensure_future, works))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def map_concurrently[T, U](
    inputs: Sequence[T], work: Callable[[T], Awaitable[U]], lanes: int
) -> list[U | ItemError]:
    """At most `lanes` at a time, so that a huge request takes turns with others."""
    results: dict[int, U | ItemError] = {}
    waiting = enumerate(inputs)

    async def lane() -> None:
        for index, value in waiting:
            try:
                results[index] = await work(value)
            except ItemError as error:
                results[index] = error.with_traceback(None)

    await together(lane() for _ in range(min(lanes, len(inputs))))
    return [results[index] for index in range(len(inputs))]
