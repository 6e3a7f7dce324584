"""A custom reward function for verl. Its `reward_kwargs` are the client's arguments."""

import json
import math
from collections.abc import Mapping
from functools import cache
from typing import Any

from rewardserve.client.client import AsyncClient
from rewardserve.client.columns import as_metadata, needs_details
from rewardserve.errors import SetupError
from rewardserve.wire import rewards_under


async def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: Any,
    extra_info: dict[str, Any],
    *,
    prompt_key: str = "prompt",
    reward_router_address: object = None,
    reward_model_tokenizer: object = None,
    **options: Any,
) -> dict[str, float]:
    if prompt_key not in extra_info:
        raise SetupError(f"verl does not pass the prompt, so put it in each row's extra_info[{prompt_key!r}]")
    others = {name: value for name, value in extra_info.items() if name != prompt_key}
    metadata = as_metadata(others) | {"data_source": data_source}
    return await _scorer(json.dumps(options, default=_unwrapped)).score(
        extra_info[prompt_key], solution_str, reference=ground_truth, metadata=metadata
    )


class _Scorer:
    def __init__(self, options: dict[str, Any]) -> None:
        self._beside = {name: options.pop(name) for name in ("tools", "chat_template_kwargs") if name in options}
        self._client = AsyncClient(**options)
        self._details = options.get("details", True)
        self._parts: list[str] | None = None

    async def score(self, prompt: Any, completion: str, **beside: Any) -> dict[str, float]:
        """verl needs the same keys for every row, so a part that did not score this one gets NaN."""
        result = await self._client.score(prompt, completion, details=self._details, **beside, **self._beside)
        self._details &= needs_details(result)
        if self._parts is None:
            _, *under = rewards_under(result.model, await self._client.models())
            self._parts = [reward["name"] for reward in under]
        scored = result.details[0].get("parts", {}) if result.details else {}
        parts = {f"parts/{name}": scored.get(name, math.nan) for name in self._parts}
        return {"score": result.numbers()[0], "failed": float(bool(result.errors)), **parts}


@cache
def _scorer(options: str) -> _Scorer:
    return _Scorer(json.loads(options))


def _unwrapped(config: Any) -> Any:
    """verl's nested `reward_kwargs` are OmegaConf's. A schema's keys keep their order, which a model reads."""
    return dict(config) if isinstance(config, Mapping) else list(config)
