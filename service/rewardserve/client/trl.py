"""A reward function for TRL's GRPOTrainer and RLOOTrainer."""

from collections.abc import Sequence
from typing import Any

from rewardserve.client.client import Client
from rewardserve.errors import SetupError


class RewardFunction:
    def __init__(
        self, url: str, *, reference_column: str = "reference", metadata_column: str = "metadata", **options: Any
    ) -> None:
        """`options` are the client's. The two columns are sent if the dataset has them. A named one must exist."""
        self._client = Client(url, **dict[str, Any](details=False, normalize="none") | options)
        self._columns = {"reference": reference_column, "metadata": metadata_column}
        self.__name__ = options.get("model") or "rewardserve"  # TRL names the logged reward after it.

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], **columns: Any) -> list[float | None]:
        for field, column in self._columns.items():
            if column != field and column not in columns:
                raise SetupError(f"{field}_column is {column!r}, and the dataset has no such column: {sorted(columns)}")
        beside = {field: columns[column] for field, column in self._columns.items() if column in columns}
        items = [
            {"prompt": prompt, "completion": completion, **{field: values[n] for field, values in beside.items()}}
            for n, (prompt, completion) in enumerate(zip(prompts, completions, strict=True))
        ]
        return self._client.score_items(items).scores
