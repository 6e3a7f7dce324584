"""What several foreign protocols need."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, get_args

from fastapi import FastAPI
from pydantic import BaseModel, ConfigDict, Discriminator, Field, StrictInt, Tag, model_validator

from rewardserve.api.errors import ErrorShape, documented
from rewardserve.api.routing import Claims
from rewardserve.api.service import Service
from rewardserve.config import Kind
from rewardserve.data.channels import may_hold_reasoning
from rewardserve.data.item import MAX_ITEMS
from rewardserve.data.sample import Sample, Verbatim
from rewardserve.errors import InvalidRequest, ItemError
from rewardserve.rewards.protocol import Reward

Bounded = Field(max_length=MAX_ITEMS, fail_fast=True)


class Foreign(BaseModel):
    """The peers take fields that they do not know, and their clients count on that."""

    model_config = ConfigDict(extra="ignore", use_attribute_docstrings=True)
    unsupported: ClassVar[dict[str, Any]] = {}
    """The peer's fields that would change the result, each with the value, besides null, at which it does not."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        for name, harmless in cls.unsupported.items():
            if fields.get(name) not in (None, harmless):
                raise ValueError(f"{name}: it would change the result, and is not supported here; leave it out")
        return fields


@dataclass(frozen=True)
class Routes:
    """Adds a protocol's routes, whose errors then have its shape."""

    app: FastAPI
    errors: ErrorShape

    def add[T](self, method: str, path: str, reply: Any, also: dict[str, Claims] | None = None) -> Callable[[T], T]:
        """`also` maps other routes' paths to a test of the body. This route answers there when the test passes."""

        def register(endpoint: Any) -> Any:
            self.app.add_api_route(
                path,
                endpoint,
                methods=[method],
                response_model=reply,
                responses=documented(self.errors),
                tags=["compatibility"],
            )
            route = self.app.routes[-1]
            self.app.state.error_shapes[path] = self.errors
            for shared_path, claims in (also or {}).items():
                self.app.state.guests[shared_path].append((claims, route))
            return endpoint

        return register


def has_any(*marks: str, unless: Sequence[str] = ("prompt", "completion", "completions")) -> Claims:
    """By default a body with a field of ours stays ours, so that a stray field in it is named in our error."""
    return lambda fields: not fields.isdisjoint(marks) and fields.isdisjoint(unless)


def _shape(value: Any) -> str:
    if not isinstance(value, list):
        return "<one>"
    if value and isinstance(value[0], int):
        return "<ids>"
    return "<several>"


Ids = Annotated[list[StrictInt], Field(fail_fast=True)]
Inputs = Annotated[
    Annotated[str, Tag("<one>")] | Annotated[Ids, Tag("<ids>")] | Annotated[list[str | Ids], Bounded, Tag("<several>")],
    Discriminator(_shape),
]
"""Rendered text or token ids, or a list of either."""


def is_batch(inputs: Inputs) -> bool:
    return _shape(inputs) == "<several>"


def is_model(reward: Reward) -> bool:
    return reward.kind in get_args(Kind)


def rendered_samples(service: Service, reward: Reward, inputs: Inputs, add_special_tokens: bool = True) -> list[Sample]:
    """A model reads them as they are. Any other reward needs the turns back, and so does dropping reasoning."""
    contents: list[Any] = list(inputs) if is_batch(inputs) else [inputs]
    settings = reward.settings
    reads_text = is_model(reward)

    def must_drop(content: str | list[int]) -> bool:
        if settings.reasoning != "drop":
            return False
        return not isinstance(content, str) or bool(settings.think_opened) or may_hold_reasoning(content)

    def sample(content: str | list[int]) -> Sample:
        if reads_text and not must_drop(content):
            return Sample("", "", verbatim=Verbatim(content, add_special_tokens))
        if isinstance(content, str) and (reward.kind == "bt" or not reads_text):
            policy = service.own_template(reward) if reads_text else service.policy(reward)
            whole = policy.whole(content, None, as_turns=True)
            if whole:
                return replace(whole, think_opened=None)  # The text is not the one that the policy was given.
        raise InvalidRequest(f"{reward.name} needs to know the response from the prompt: send messages, or use /score")

    return list(map(sample, contents))


def located[T](make: Callable[..., T], *columns: Sequence[Any]) -> list[T]:
    """As map, except that an error names its item."""
    results = []
    for index, row in enumerate(zip(*columns, strict=True)):
        try:
            results.append(make(*row))
        except ItemError as error:
            raise error.at(index) from None
    return results
