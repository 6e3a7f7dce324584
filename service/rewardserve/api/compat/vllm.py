"""vLLM's /classify, /pooling, /score and /rerank."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, TypedDict

import numpy as np
from fastapi import FastAPI, Request, Response
from pydantic import AliasChoices, Field, Tag

from rewardserve.api.compat._activation import as_in_vllm, labelled, vllm_squashes
from rewardserve.api.compat._pairs import PairOptions, Rerank, Reranked
from rewardserve.api.compat._pooling import ERRORS, Classified, Encoding, Input, Listing, classified, listing
from rewardserve.api.compat._shared import Bounded, Routes, has_any, is_model
from rewardserve.api.replies import respond
from rewardserve.api.service import Service
from rewardserve.config import ScoreOptions
from rewardserve.data.messages import Text, either
from rewardserve.data.sample import Sample
from rewardserve.errors import InvalidRequest, ItemError
from rewardserve.model.arrays import sigmoid, softmax
from rewardserve.rewards.protocol import ItemScore, Reward
from rewardserve.rewards.scoring import ScoringResult

# vLLM runs these bts' heads at every token, and its clients take the last row.
_READ_AT_EVERY_TOKEN = ("qwen-math-rm", "worldpm", "internlm2", "polar")
_QUERIES = ("queries", "text_1", "data_1")

Texts = Annotated[Text | Annotated[list[str], Bounded, Tag("<list>")], either("a string or a list of strings")]


class Pooling(Input, Encoding):
    unsupported: ClassVar[dict[str, Any]] = Input.unsupported | {"dimensions": None}

    task: Literal["classify", "token_classify"] | None = None


class Pooled(TypedDict):
    index: int
    object: Literal["pooling"]
    data: list[float] | list[list[float]] | str


class Pairs(PairOptions):
    """One query for all the documents, or one for each."""

    queries: Texts = Field(validation_alias=AliasChoices(*_QUERIES))
    """Or `text_1`, or `data_1`."""
    documents: Texts = Field(validation_alias=AliasChoices("documents", "items", "text_2", "data_2"))
    """Or `items`, `text_2` or `data_2`."""

    def columns(self) -> tuple[list[str], list[str]]:
        queries = _as_list(self.queries)
        documents = _as_list(self.documents)
        if len(queries) == 1:
            return queries * len(documents), documents
        if len(queries) != len(documents):
            raise InvalidRequest(f"give one query, or one for each of the {len(documents)} documents")
        return queries, documents


class PairScore(TypedDict):
    index: int
    object: Literal["score"]
    score: float


def add_routes(app: FastAPI, service: Service) -> None:
    routes = Routes(app, ERRORS)

    @routes.add("POST", "/classify", Listing[Classified])
    async def classify(body: Input, http: Request) -> Response:
        """A logit gets a sigmoid, unless `use_activation` is false. SGLang's body is answered as on `/encode`."""
        return await classified(service, http, service.find_for(http, body.model), body)

    @routes.add("POST", "/pooling", Listing[Pooled])
    async def pooling(body: Pooling, http: Request) -> Response:
        """A row for each step or token, from a model that scores those, and otherwise a vector as in `/classify`."""
        reward = service.find_for(http, body.model)
        scored, outputs = await _pool(service, http, reward, body)
        data = [{"object": "pooling", "data": body.encoded(output)} for output in outputs]
        return listing(scored, "pool", data)

    @routes.add("POST", "/v1/score", Listing[PairScore], also={"/score": has_any(*_QUERIES)})
    async def vllm_score(body: Pairs, http: Request) -> Response:
        """Each query is a prompt, and its document the completion. SGLang's body is answered as on its own route."""
        reward = service.find_for(http, body.model)
        scored, scores = await body.score_pairs(service, http, reward, *body.columns())
        activated = as_in_vllm(reward, scores, body.use_activation)
        return listing(scored, "score", [{"object": "score", "score": score} for score in activated])

    @routes.add("POST", "/vllm/v1/rerank", Reranked, also={"/rerank": has_any("documents")})
    async def vllm_rerank(body: Rerank, http: Request) -> Response:
        """vLLM's rerank. Unlike Cohere's on `/v1/rerank`, it leaves a regression model raw."""
        reward = service.find_for(http, body.model)
        activation = partial(as_in_vllm, reward, use_activation=body.use_activation)
        return respond(await body.rank(service, http, reward, activation))


def _as_list(texts: str | list[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else texts


def _tasks(reward: Reward) -> list[str]:
    """The first is the default."""
    if is_model(reward) and reward.kind != "bt":
        return ["token_classify"]
    if reward.describe().get("family") in _READ_AT_EVERY_TOKEN:
        return ["token_classify", "classify"]
    return ["classify"]


async def _pool(service: Service, http: Request, reward: Reward, body: Pooling) -> tuple[ScoringResult, list[Any]]:
    tasks = _tasks(reward)
    task = body.task or tasks[0]
    if task not in tasks:
        raise InvalidRequest(f"task: {reward.name} does {' and '.join(tasks)}")
    if task == "classify":
        return await _vectors(service, http, reward, body)
    if reward.kind == "bt":
        return await _score_rows(service, http, reward, body)
    return await _head_rows(service, http, reward, body)


async def _vectors(service: Service, http: Request, reward: Reward, body: Pooling) -> tuple[ScoringResult, list[Any]]:
    scored, scores = await service.numbers(http, reward, body.samples(service, reward))
    squash = vllm_squashes(reward, body.use_activation)
    return scored, [row.values for row in labelled(reward, scores, squash)]


async def _score_rows(
    service: Service, http: Request, reward: Reward, body: Pooling
) -> tuple[ScoringResult, list[Any]]:
    """A bt's last row is its score, so the rows are on its scale, and a failure score is one row."""
    samples = _at_every_token(body.samples(service, reward))
    scored, scores = await service.numbers(http, reward, samples)
    settings = reward.settings
    lowest, highest = settings.clip or (-np.inf, np.inf)

    def rows(item: ItemScore | ItemError, score: float) -> Any:
        if isinstance(item, ItemError):
            return np.array([[score]])
        scaled = (np.asarray(item.outputs, np.float64) - settings.mean) / settings.std
        return np.clip(scaled, lowest, highest)

    data = list(map(rows, scored.results.items, scores))
    if vllm_squashes(reward, body.use_activation):
        return scored, list(map(sigmoid, data))
    return scored, data


async def _head_rows(service: Service, http: Request, reward: Reward, body: Pooling) -> tuple[ScoringResult, list[Any]]:
    asked = ScoreOptions(on_error="fail", details=False, normalize="none", truncate="error")
    samples = _at_every_token(body.samples(service, reward))
    scored = await service.score(http, reward, samples, asked)
    rows = [np.ascontiguousarray(item.outputs) for item in scored.results.items if isinstance(item, ItemScore)]
    if body.use_activation is False:
        return scored, rows
    squash = softmax if reward.kind == "prm" else sigmoid
    return scored, list(map(squash, rows))


def _at_every_token(samples: list[Sample]) -> list[Sample]:
    return [replace(sample, every_token=True) for sample in samples]
