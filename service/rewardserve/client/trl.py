"""Reward functions for TRL's GRPOTrainer and RLOOTrainer."""

import os
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

from rewardserve.client.client import AsyncClient, Client
from rewardserve.client.columns import as_metadata, needs_details
from rewardserve.client.job import Item
from rewardserve.client.results import Result
from rewardserve.errors import SetupError

# TRL passes these among the data set's columns.
_TRAINERS_OWN = frozenset({"completion_ids", "trainer_state", "log_extra", "log_metric", "environments"})


class _Adapter[C: (Client, AsyncClient)]:
    _client_class: type[C]

    def __init__(
        self,
        url: str,
        *,
        reference_column: str = "reference",
        metadata_column: str = "metadata",
        columns: Collection[str] | None = None,
        tools: Sequence[Item] | None = None,
        chat_template_kwargs: Item | None = None,
        **options: Any,
    ) -> None:
        """The reference's and the metadata's columns are sent if the data set has them. A named one must exist.

        All other columns, or only those in `columns`, join the metadata. `tools` are the schemas of the trainer's.
        `options` are the client's.
        """
        self._client: C = self._client_class(url, **dict[str, Any](normalize="none") | options)
        self._details: bool = options.get("details", True)
        self._reference: str = reference_column
        self._metadata: str = metadata_column
        self._others: Collection[str] | None = columns
        self._beside = {"tools": tools, "chat_template_kwargs": chat_template_kwargs}
        self.__name__ = options.get("model") or "rewardserve"  # TRL names the logged reward after it.

    def _items(self, prompts: Sequence[Any], completions: Sequence[Any], columns: dict[str, Any]) -> list[Item]:
        self._check_named(columns)
        missing = [None] * len(prompts)
        references = columns.get(self._reference, missing)
        metadata = columns.get(self._metadata, missing)
        joining = self._joining_metadata(columns, len(prompts))
        items: list[Item] = []
        for n, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
            others = {name: columns[name][n] for name in joining}
            item = {"prompt": prompt, "completion": completion, "reference": references[n]}
            items.append(item | {"metadata": self._joined(metadata[n], others)} | self._beside)
        return items

    def _check_named(self, columns: dict[str, Any]) -> None:
        """A column under its default name may be missing."""
        named = [("one of columns", column) for column in self._others or ()]
        if self._metadata != "metadata":
            named.insert(0, ("metadata_column", self._metadata))
        if self._reference != "reference":
            named.insert(0, ("reference_column", self._reference))
        for argument, column in named:
            if column not in columns:
                raise SetupError(f"{argument} is {column!r}, and the dataset has no such column: {sorted(columns)}")

    def _joining_metadata(self, columns: dict[str, Any], rows: int) -> list[str]:
        names = columns.keys() - _TRAINERS_OWN - {self._reference} if self._others is None else set(self._others)
        return [name for name in sorted(names - {self._metadata}) if _has_length(columns[name], rows)]

    def _joined(self, metadata: Any, others: dict[str, Any]) -> Any:
        """Metadata that is no dict stays as it is, unless columns were asked for by name."""
        if self._others and not isinstance(metadata, dict | None):
            metadata = {self._metadata: metadata}
        if others and isinstance(metadata, dict | None):
            return as_metadata(others) | (metadata or {})
        return metadata

    def _scores(self, result: Result, log_metric: Callable[[str, float], None] | None) -> list[float | None]:
        self._details &= needs_details(result)
        if log_metric:
            self._log(result, log_metric)
        return result.scores

    def _log(self, result: Result, log_metric: Callable[[str, float], None]) -> None:
        """Each row is logged alone, so that TRL's mean is over the rows that a part scored, in all processes."""
        failed = {error["index"] for error in result.errors}
        for index in range(len(result.scores)):
            log_metric(f"rewards/{self.__name__}/failed", float(index in failed))
        if _takes_uneven_metrics():
            for detail in result.details:
                for name, score in detail.get("parts", {}).items():
                    log_metric(f"rewards/{self.__name__}/parts/{name}", score)


class RewardFunction(_Adapter[Client]):
    _client_class = Client

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], **columns: Any) -> list[float | None]:
        result = self._client.score_items(self._items(prompts, completions, columns), details=self._details)
        return self._scores(result, columns.get("log_metric"))


class AsyncRewardFunction(_Adapter[AsyncClient]):
    """TRL awaits it together with its other such functions."""

    _client_class = AsyncClient

    async def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], **columns: Any) -> list[float | None]:
        result = await self._client.score_items(self._items(prompts, completions, columns), details=self._details)
        return self._scores(result, columns.get("log_metric"))


def _has_length(values: Any, rows: int) -> bool:
    """A later TRL may pass more of its own."""
    return hasattr(values, "__len__") and not isinstance(values, str | dict) and len(values) == rows


def _takes_uneven_metrics() -> bool:
    """Before 1.14, TRL hangs if its processes log different names, as they would for rows of different routes."""
    version = getattr(sys.modules.get("trl"), "__version__", "1.14")
    return os.environ.get("WORLD_SIZE", "1") == "1" or tuple(map(int, version.split(".")[:2])) >= (1, 14)
