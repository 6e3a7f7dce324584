"""What the routes take."""

from typing import Any, Self

from pydantic import ConfigDict, Field, StrictBool, model_validator

from rewardserve.config import ScoreOptions
from rewardserve.data.item import MAX_ITEMS, Completions, Context, Item
from rewardserve.data.sample import Completion, Prompt, Sample
from rewardserve.errors import TooLarge
from rewardserve.wire import Weighing

MAX_VOTERS = 4096


def _examples(*examples: dict[str, Any]) -> ConfigDict:
    return ConfigDict(json_schema_extra={"examples": list(examples)})


class Request(ScoreOptions):
    model: str | None = None
    """May be left out when one reward is served, or one is the default."""
    fingerprint: str | None = None
    """The request is refused unless the reward has this one, as in `/models` and beside its scores."""


class ScoreRequest(Request, Item):
    """One prompt with its completions, or `items` that each have their own."""

    model_config = _examples(
        {"prompt": "2+2?", "completion": "4"},
        {"prompt": [{"role": "user", "content": "2+2?"}], "completions": ["4", "5"], "normalize": "group"},
        {
            "model": "demo-prm",
            "items": [{"prompt": "2+2?", "completion": {"steps": ["2+2=4", "So 4."]}}],
            "aggregate": "mean",
        },
    )
    items: list[Item] | None = Field(None, max_length=MAX_ITEMS, fail_fast=True)

    def _check(self) -> None:
        if self.items is None:
            super()._check()
            return
        for name in Item.model_fields:
            if getattr(self, name) is not None:
                raise ValueError(f"with items, {name} goes inside each item")

    def samples(self) -> list[Sample]:
        if self.items is None:
            return super().samples()
        samples = [sample for item in self.items for sample in item.samples()]
        if len(samples) > MAX_ITEMS:
            raise TooLarge(f"the request has {len(samples)} items, and the limit is {MAX_ITEMS}")
        return samples


class RerankRequest(Request, Context):
    model_config = _examples({"prompt": "2+2?", "completions": ["5", "4", "Four."], "top_k": 2})
    prompt: Prompt
    completions: Completions
    top_k: int | None = Field(None, gt=0)
    """How many of the best to give. Default: all."""
    vote: StrictBool | Weighing = False
    """Rank equal final answers together, by their weight. true picks the weighing that suits the scores."""

    @model_validator(mode="after")
    def _check_voters(self) -> Self:
        if self.vote and len(self.completions) > MAX_VOTERS:
            raise ValueError(f"a vote takes at most {MAX_VOTERS} completions")
        return self


class CompareRequest(Request, Context):
    model_config = _examples({"prompt": "2+2?", "chosen": "4", "rejected": "5"})
    prompt: Prompt
    chosen: Completion
    rejected: Completion
