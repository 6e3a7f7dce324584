"""vLLM's /classify and /pooling, and SGLang's /classify and /v1/embeddings."""

import time
import uuid
from dataclasses import replace
from http import HTTPStatus
from typing import Any, Literal, NotRequired, Self

import numpy as np
from fastapi import FastAPI, Request, Response
from pydantic import Field, model_validator
from typing_extensions import TypedDict

from rewardserve.api.compat._shared import Foreign, Inputs, is_batch, is_model, rendered_samples
from rewardserve.api.errors import documented
from rewardserve.api.replies import respond
from rewardserve.api.service import Service
from rewardserve.config import ScoreOptions
from rewardserve.data.messages import Tools
from rewardserve.data.sample import Messages, Sample, Steps, completion_start
from rewardserve.errors import InvalidRequest
from rewardserve.model.arrays import sigmoid, softmax
from rewardserve.rewards.protocol import Reward, Score
from rewardserve.rewards.scoring import Scored
from rewardserve.wire import Error


class Pooling(Foreign):
    """Nothing is truncated on a request's say: an input that is too long is a bad item."""

    model: str | None = None
    input: Inputs | None = None
    messages: Messages | None = None
    text: Inputs | None = None
    """SGLang's name for `input`. It, or `input_ids`, gets SGLang's reply."""
    input_ids: Inputs | None = None
    tools: Tools = None
    chat_template_kwargs: dict[str, Any] | None = None
    use_activation: bool | None = None
    add_special_tokens: bool = True
    task: Literal["classify", "token_classify"] | None = None
    # vLLM has other values for these, which must not pass for the default.
    encoding_format: Literal["float"] | None = None
    add_generation_prompt: Literal[False] = False
    continue_final_message: Literal[False] = False
    chat_template: None = Field(None, description="A request can never supply a template.")

    @model_validator(mode="after")
    def _check_one_input(self) -> Self:
        if [self.input, self.messages, self.text, self.input_ids].count(None) != 3:
            raise ValueError("give one of input, messages, text and input_ids")
        return self


class Datum(TypedDict):
    index: int
    label: NotRequired[str]
    probs: NotRequired[list[float]]
    num_classes: NotRequired[int]
    object: NotRequired[str]
    data: NotRequired[list[float] | list[list[float]]]
    embedding: NotRequired[list[float]]


class Envelope(TypedDict):
    id: str
    object: Literal["list"]
    created: int
    model: str
    data: list[Datum]
    usage: dict[str, int]


class Embedding(TypedDict):
    embedding: list[float]
    meta_info: dict[str, Any]


class VllmError(TypedDict):
    error: dict[str, str | int | None]


def add_routes(app: FastAPI, service: Service) -> None:
    common: dict[str, Any] = {"responses": documented(VllmError, invalid=400), "tags": ["compatibility"]}
    app.state.error_shapes |= dict.fromkeys(["/classify", "/pooling", "/v1/embeddings"], _error)

    @app.put("/classify", include_in_schema=False)
    @app.post("/classify", response_model=Envelope | Embedding | list[Embedding], **common)
    async def classify(body: Pooling, http: Request) -> Response:
        """One number for each input. In vLLM's form a logit gets a sigmoid, unless `use_activation` is false."""
        reward = service.find_for(http, body.model)
        scored, scores = await service.numbers(http, reward, _samples(service, reward, body))
        if (sglang := body.input_ids if body.text is None else body.text) is not None:
            replies = [Embedding(embedding=[score], meta_info={}) for score in scores]
            return respond(replies if is_batch(sglang) else replies[0])
        probs = _activated(reward, body, scores)
        return _envelope(scored, "classify", [{"label": "LABEL_0", "probs": [p], "num_classes": 1} for p in probs])

    @app.post("/v1/embeddings", response_model=Envelope, **common)
    async def embeddings(body: Pooling, http: Request) -> Response:
        """The raw score as an embedding of one number, which is how verl reads it from SGLang."""
        reward = service.find_for(http, body.model)
        scored, scores = await service.numbers(http, reward, _samples(service, reward, body))
        return _envelope(scored, "embd", [{"object": "embedding", "embedding": [score]} for score in scores])

    @app.post("/pooling", response_model=Envelope, **common)
    async def pooling(body: Pooling, http: Request) -> Response:
        """A row for each step or token, from a model that scores those, and otherwise a vector of one number."""
        reward = service.find_for(http, body.model)
        task = "token_classify" if is_model(reward) and reward.kind != "bt" else "classify"
        if body.task not in (None, task):
            raise InvalidRequest(f"task: {reward.name} does {task}")
        samples = _samples(service, reward, body)
        if task == "classify":
            scored, scores = await service.numbers(http, reward, samples)
            rows: list[Any] = [[value] for value in _activated(reward, body, scores)]
        else:
            asked = ScoreOptions(on_error="fail", details=False, normalize="none", truncate="error")
            scored = await service.score(http, reward, [replace(each, every_token=True) for each in samples], asked)
            activation = (
                np.ascontiguousarray if body.use_activation is False else softmax if reward.kind == "prm" else sigmoid
            )
            rows = [activation(item.outputs) for item in scored.results.items if isinstance(item, Score)]
        return _envelope(scored, "pool", [{"object": "pooling", "data": row} for row in rows])


def _samples(service: Service, reward: Reward, body: Pooling) -> list[Sample]:
    if body.messages is None:
        inputs = next(each for each in (body.input, body.text, body.input_ids) if each is not None)
        return rendered_samples(service, reward, inputs, body.add_special_tokens)
    start = completion_start(body.messages)
    sample = Sample(body.messages[:start], body.messages[start:], body.tools, body.chat_template_kwargs)
    # vLLM's callers end each step with the checkpoint's own control token.
    renderer = getattr(reward, "renderer", None)
    if not renderer or not renderer.has_control_marker or sample.written != sample.last_turn["content"]:
        return [sample]
    *steps, rest = sample.written.split(renderer.spec.step_marker)
    if not steps:
        return [sample]
    return [replace(sample, completion=Steps(steps=[*steps, rest] if rest.strip() else steps))]


def _activated(reward: Reward, body: Pooling, scores: list[float]) -> list[float]:
    squash = reward.kind in ("bt", "value") and body.use_activation is not False
    return [float(sigmoid(score)) for score in scores] if squash and not reward.describe().get("regression") else scores


def _envelope(scored: Scored, prefix: str, data: list[dict[str, Any]]) -> Response:
    tokens = scored.results.input_tokens
    head = {"id": f"{prefix}-{uuid.uuid4().hex}", "object": "list", "created": int(time.time())}
    indexed = [{"index": index, **datum} for index, datum in enumerate(data)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return respond({**head, "model": scored.reward.name, "data": indexed, "usage": usage})


def _error(error: Error, status: int) -> tuple[object, int]:
    status = 400 if status == 422 else status
    name = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"
    return VllmError(error={"message": error["message"], "type": name, "param": None, "code": status}), status
