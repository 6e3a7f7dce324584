"""A prompt with its completions, as a request or a file's row gives them."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from rewardserve.config import Strict
from rewardserve.data.messages import Tools, check_nesting
from rewardserve.data.sample import Completion, Prompt, Sample

MAX_ITEMS = 65_536

Json = Annotated[Any, AfterValidator(check_nesting)]
Completions = Annotated[list[Completion], Field(max_length=MAX_ITEMS, fail_fast=True)]


class Context(Strict):
    """What may stand beside a prompt."""

    reference: Json = None
    """The right answer, or tests. Models do not read it."""
    metadata: Json = None
    """Anything else about the prompt, for a route or a function. Models do not read it."""
    tools: Tools = None
    """The schemas of the tools that the policy had."""
    chat_template_kwargs: dict[str, Any] | None = None
    """Variables for the chat template."""

    def samples_of(self, prompt: Prompt, completions: list[Completion]) -> list[Sample]:
        beside = self.tools, self.chat_template_kwargs, self.reference, self.metadata
        return [Sample(prompt, completion, *beside) for completion in completions]


class Item(Context):
    prompt: Prompt | None = None
    """A string is one user turn."""
    completion: Completion | None = None
    completions: Completions | None = None

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        self._check()
        return self

    def _check(self) -> None:
        if self.prompt is None or (self.completion is None) == (self.completions is None):
            raise ValueError("give a prompt, and either completion or completions")

    def samples(self) -> list[Sample]:
        assert self.prompt is not None
        if self.completion is not None:
            return self.samples_of(self.prompt, [self.completion])
        return self.samples_of(self.prompt, self.completions or [])
