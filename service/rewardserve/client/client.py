"""The two clients. Both run the same coroutines on their transport's thread, and differ only in how they wait."""

import asyncio
import os
from collections.abc import Coroutine, Sequence
from typing import Any, Self
from urllib.parse import quote

from rewardserve.client import job
from rewardserve.client.job import Item
from rewardserve.client.results import Result
from rewardserve.client.transport import Transport
from rewardserve.errors import SetupError
from rewardserve.wire import ModelInfo, Vote

Prompt = str | Sequence[Item]
Completion = str | Sequence[Item] | Item

_BESIDE_PROMPT = ("reference", "metadata", "tools", "chat_template_kwargs")


class _Calls:
    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        api_key: str | None = None,
        deadline: float = 600,
        timeout: float = 1800,
        connections: int = 64,
        request_items: int = 256,
        **options: Any,
    ) -> None:
        """`options`, such as `model` or `truncate`, go with every call that does not set them.

        A request is tried again for `deadline` seconds, and one try may take `timeout`. A job is split into
        requests of about `request_items` completions. The key defaults to REWARDSERVE_API_KEY.
        """
        if not url.startswith(("http://", "https://")):
            raise SetupError(f"the URL must start with http:// or https://, and is {url!r}")
        key = api_key or os.environ.get("REWARDSERVE_API_KEY")
        self._transport = Transport(url, key, deadline, timeout, connections)
        self._request_items, self._options = request_items, options

    def close(self) -> None:
        self._transport.close()

    async def _score(self, prompt: Prompt, completions: Sequence[Completion] | str, options: dict[str, Any]) -> Result:
        beside = {name: options.pop(name) for name in _BESIDE_PROMPT if name in options}
        listed = [completions] if isinstance(completions, str) else list(completions)
        return await self._score_items([{"prompt": prompt, "completions": listed, **beside}], options)

    async def _score_items(self, items: Sequence[Item], options: dict[str, Any]) -> Result:
        return await job.score(self._transport, items, self._options | options, self._request_items)

    async def _vote(self, prompt: Prompt, completions: Sequence[Completion], options: dict[str, Any]) -> list[Vote]:
        body = {"prompt": prompt, "completions": list(completions), "vote": True, **self._options, **options}
        return list((await job.ask(self._transport, "/rerank", body))["votes"])

    async def _models(self, route: str = "/models", method: str = "GET") -> dict[str, ModelInfo]:
        return {model["name"]: model for model in (await job.ask(self._transport, route, None, method))["models"]}

    async def _reload(self, model: str) -> dict[str, ModelInfo]:
        return await self._models(f"/models/{quote(model)}/reload", "POST")


class Client(_Calls):
    """Safe to share between threads, to fork and to pickle."""

    def score(self, prompt: Prompt, completions: Sequence[Completion] | str, **options: Any) -> Result:
        """`options` are those of `/score`, and what may stand beside a prompt."""
        return self._wait(self._score(prompt, completions, options))

    def score_items(self, items: Sequence[Item], **options: Any) -> Result:
        """Any number of `/score`'s items. One set of weights scores them all, even across a swap."""
        return self._wait(self._score_items(items, options))

    def vote(self, prompt: Prompt, completions: Sequence[Completion], **options: Any) -> list[Vote]:
        """The completions' different final answers, the winner first. `options` are those of `/rerank`."""
        return self._wait(self._vote(prompt, completions, options))

    def models(self) -> dict[str, ModelInfo]:
        return self._wait(self._models())

    def reload(self, model: str) -> dict[str, ModelInfo]:
        """Gives the rewards that were loaded anew."""
        return self._wait(self._reload(model))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _wait[T](self, work: Coroutine[Any, Any, T]) -> T:
        future = self._transport.run(work)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C.


class AsyncClient(_Calls):
    """As `Client`, from any event loop."""

    async def score(self, prompt: Prompt, completions: Sequence[Completion] | str, **options: Any) -> Result:
        return await self._wait(self._score(prompt, completions, options))

    async def score_items(self, items: Sequence[Item], **options: Any) -> Result:
        return await self._wait(self._score_items(items, options))

    async def vote(self, prompt: Prompt, completions: Sequence[Completion], **options: Any) -> list[Vote]:
        return await self._wait(self._vote(prompt, completions, options))

    async def models(self) -> dict[str, ModelInfo]:
        return await self._wait(self._models())

    async def reload(self, model: str) -> dict[str, ModelInfo]:
        return await self._wait(self._reload(model))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def _wait[T](self, work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
        return asyncio.wrap_future(self._transport.run(work))
