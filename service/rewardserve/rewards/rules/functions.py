"""A user's own function, named in the config file as `module:name` or `file.py:name`."""

import asyncio
import inspect
import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any

from rewardserve.data.sample import Sample, as_turns, check_nesting
from rewardserve.errors import FunctionFailed, InvalidText, SetupError
from rewardserve.rewards.rules.pool import CutOff, Workers
from rewardserve.rewards.rules.sources import Sources, read_sources


class UsersFunction:
    def __init__(self, place: str, offered: list[str], workers: int, seconds: float) -> None:
        """It is called with those of the `offered` keywords that it takes."""
        source, _, name = place.rpartition(":")
        try:
            sources = read_sources(source)
            self.fingerprint = sources.digest
            self._workers = Workers(partial(_load, sources, name, offered), workers, seconds, users_own=True)
        except SetupError as error:
            raise SetupError(f"function: cannot use {place}: {error}") from None

    async def __call__(self, sample: Sample, **completion: Any) -> Any:
        prompt = sample.prompt if isinstance(sample.prompt, str) else as_turns(sample.prompt, "user")
        try:  # Pickling is recursive, and a tool call's arguments have not been checked yet.
            for value in (prompt, *completion.values()):
                check_nesting(value)
        except ValueError as error:
            raise InvalidText(str(error)) from None
        try:
            return await self._workers.call(
                {"prompt": prompt, "reference": sample.reference, "metadata": sample.metadata, **completion}
            )
        except CutOff as cut:  # Nobody here knows which score would mean wrong.
            raise FunctionFailed(f"the function failed: {cut}") from None


def _load(sources: Sources, name: str, offered: list[str]) -> Callable[[dict[str, Any]], Any]:
    sources.install()
    function = pkgutil.resolve_name(f"{sources.main}:{name}")
    signature = inspect.signature(function)
    takes_all = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    taken = [name for name in offered if takes_all or name in signature.parameters]
    signature.bind(**dict.fromkeys(taken))

    def call(arguments: dict[str, Any]) -> Any:
        result = function(**{name: arguments[name] for name in taken})
        result = asyncio.run(result) if inspect.iscoroutine(result) else result
        # Only plain values go back, so that the server need not import what the function does.
        return str(result) if isinstance(result, str) else float(result)

    return call
