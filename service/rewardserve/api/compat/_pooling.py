"""What vLLM and SGLang took from OpenAI's embeddings: the input, the list that holds the results, and the error."""

import base64
import time
import uuid
from dataclasses import replace
from http import HTTPStatus
from typing import Any, ClassVar, Literal, Self, TypedDict

import numpy as np
from fastapi import Request, Response
from numpy.typing import ArrayLike
from pydantic import AliasChoices, BaseModel, Field, model_validator

from rewardserve.api.compat._activation import labelled, vllm_squashes
from rewardserve.api.compat._shared import Foreign, Inputs, rendered_samples
from rewardserve.api.errors import ErrorShape
from rewardserve.api.replies import respond
from rewardserve.api.service import Service
from rewardserve.data.messages import Tools
from rewardserve.data.sample import Messages, Sample, Steps, completion_start
from rewardserve.rewards.protocol import Reward
from rewardserve.rewards.scoring import ScoringResult
from rewardserve.wire import Error

SGLANG_EXTRAS = dict.fromkeys(
    ["lora_path", "input_embeds", "embed_overrides", "image_data", "video_data", "audio_data"]
) | {"return_pooled_hidden_states": False}
_BYTE_ORDERS: dict[str, Literal["=", "<", ">"]] = {"native": "=", "little": "<", "big": ">"}


class Options(Foreign):
    """What every one of vLLM's requests may have."""

    unsupported: ClassVar[dict[str, Any]] = {"normalize": False, "padding": "do_not_pad", "chat_template": None}

    model: str | None = None
    use_activation: bool | None = Field(None, validation_alias=AliasChoices("use_activation", "activation", "softmax"))
    chat_template_kwargs: dict[str, Any] | None = None


class Input(Options):
    """Rendered text or token ids in `input`, or one conversation in `messages`."""

    unsupported: ClassVar[dict[str, Any]] = (
        Options.unsupported
        | SGLANG_EXTRAS
        | {"add_generation_prompt": False, "continue_final_message": False, "text": None, "input_ids": None}
    )

    input: Inputs | None = None
    messages: Messages | None = None
    tools: Tools = None
    add_special_tokens: bool | None = None

    @model_validator(mode="after")
    def _check_one_input(self) -> Self:
        if (self.input is None) == (self.messages is None):
            raise ValueError("give either input or messages")
        return self

    def samples(self, service: Service, reward: Reward) -> list[Sample]:
        if self.input is not None:
            return rendered_samples(service, reward, self.input, self.add_special_tokens is not False)
        assert self.messages is not None
        start = completion_start(self.messages)
        sample = Sample(self.messages[:start], self.messages[start:], self.tools, self.chat_template_kwargs)
        return [_with_marked_steps(sample, reward)]


def _with_marked_steps(sample: Sample, reward: Reward) -> Sample:
    """vLLM's callers end each step with the checkpoint's own control token."""
    renderer = getattr(reward, "renderer", None)
    if not renderer or not renderer.has_control_marker:
        return sample
    if sample.written != sample.last_turn["content"]:
        return sample
    *steps, rest = sample.written.split(renderer.spec.step_marker)
    if not steps:
        return sample
    if rest.strip():
        steps.append(rest)
    return replace(sample, completion=Steps(steps=steps))


class Encoding(BaseModel):
    encoding_format: Literal["float", "base64"] | None = None
    embed_dtype: Literal["float32", "float16"] = "float32"
    endianness: Literal["native", "little", "big"] = "native"

    def encoded(self, values: ArrayLike) -> Any:
        if self.encoding_format != "base64":
            return values
        dtype = np.dtype(self.embed_dtype).newbyteorder(_BYTE_ORDERS[self.endianness])
        return base64.b64encode(np.asarray(values, dtype).tobytes()).decode()


class TokenUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class Listing[T](TypedDict):
    id: str
    object: Literal["list"]
    created: int
    model: str
    data: list[T]
    usage: TokenUsage


class Classified(TypedDict):
    index: int
    label: str
    probs: list[float]
    num_classes: int


def token_usage(scored: ScoringResult) -> TokenUsage:
    tokens = scored.results.input_tokens
    return TokenUsage(prompt_tokens=tokens, total_tokens=tokens)


def listing(scored: ScoringResult, prefix: str, data: list[dict[str, Any]]) -> Response:
    head = {"id": f"{prefix}-{uuid.uuid4().hex}", "object": "list", "created": int(time.time())}
    indexed = [{"index": index, **datum} for index, datum in enumerate(data)]
    return respond({**head, "model": scored.reward.name, "data": indexed, "usage": token_usage(scored)})


async def classified(service: Service, http: Request, reward: Reward, body: Input) -> Response:
    scored, scores = await service.numbers(http, reward, body.samples(service, reward))
    squash = vllm_squashes(reward, body.use_activation)
    data = []
    for names, probs in labelled(reward, scores, squash):
        likeliest = probs.index(max(probs))
        data.append({"label": names[likeliest], "probs": probs, "num_classes": len(probs)})
    return listing(scored, "classify", data)


class Problem(TypedDict):
    message: str
    type: str
    param: None
    code: int


class OpenaiError(TypedDict):
    error: Problem


def problem(error: Error, status: int) -> Problem:
    name = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"
    return Problem(message=error["message"], type=name, param=None, code=status)


ERRORS = ErrorShape(OpenaiError, lambda error, status: OpenaiError(error=problem(error, status)), {422: 400})
