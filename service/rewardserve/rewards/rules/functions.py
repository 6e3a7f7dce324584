"""A user's own function, named in the config file as `module:name` or `file.py:name`."""

import asyncio
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import orjson

from rewardserve.data.messages import check_nesting
from rewardserve.data.sample import Sample, as_turns
from rewardserve.errors import FunctionFailed, InvalidText, SetupError
from rewardserve.rewards.rules.pool import CutOff, Workers
from rewardserve.rewards.rules.sources import Sources, read_sources

_DETAIL_BYTES = 65_536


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
        arguments = {"prompt": prompt, "reference": sample.reference, "metadata": sample.metadata, **completion}
        try:
            return await self._workers.call(arguments)
        except CutOff as cut:  # This is an error, since we cannot know which score the user means by wrong.
            raise FunctionFailed(f"the function failed: {cut}") from None


def _load(sources: Sources, name: str, offered: list[str]) -> Callable[[dict[str, Any]], Any]:
    sources.install()
    function = pkgutil.resolve_name(f"{sources.main}:{name}")
    signature = inspect.signature(function)
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    taken = [name for name in offered if takes_all or name in signature.parameters]
    signature.bind(**dict.fromkeys(taken))

    def call(arguments: dict[str, Any]) -> Any:
        result = function(**{name: arguments[name] for name in taken})
        if inspect.iscoroutine(result):
            result = asyncio.run(result)
        # Only plain values go back, so that the server need not import what the function does.
        if isinstance(result, Mapping) and "score" in result:
            result = result["score"], {name: value for name, value in result.items() if name != "score"}
        if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):
            return _plain(result[0]), _as_json(result[1])
        return _plain(result)

    return call


def _plain(value: Any) -> str | float:
    if isinstance(value, str):
        return str(value)
    return float(value)


def _as_json(details: Mapping[Any, Any]) -> Any:
    """Details that are too large or no JSON become the start of their text, so they never cost an item its score."""
    with suppress(TypeError, ValueError):
        data = orjson.dumps(dict(details), str, orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS)
        if len(data) <= _DETAIL_BYTES:
            return check_nesting(orjson.loads(data))
    return {"text": ascii(details)[:_DETAIL_BYTES]}
