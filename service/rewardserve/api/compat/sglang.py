"""SGLang's /classify and /encode, and its /v1/classify, /v1/score and /v1/rerank."""

from typing import Annotated, Any, ClassVar, Literal, NotRequired, Self, TypedDict

from fastapi import FastAPI, Request, Response
from pydantic import model_validator

from rewardserve.api.compat._activation import label_names, labelled
from rewardserve.api.compat._pairs import Rerank
from rewardserve.api.compat._pooling import (
    ERRORS,
    SGLANG_EXTRAS,
    Classified,
    Input,
    Listing,
    Problem,
    TokenUsage,
    classified,
    problem,
    token_usage,
)
from rewardserve.api.compat._shared import Bounded, Foreign, Ids, Inputs, Routes, has_any, is_batch, rendered_samples
from rewardserve.api.errors import ErrorShape
from rewardserve.api.replies import respond
from rewardserve.api.service import Service
from rewardserve.errors import InvalidRequest, TooLarge
from rewardserve.rewards.protocol import Reward
from rewardserve.wire import Error

# A query is copied into each of its items, so a small body could otherwise fill the memory.
_MOST_JOINED = 2**24
_IS_ENCODE = has_any("text", "input_ids", unless=("input", "messages"))
_IS_SCORING = has_any("items", unless=("queries", "text_1", "data_1"))


class Encode(Foreign):
    """Rendered `text`, or `input_ids`."""

    unsupported: ClassVar[dict[str, Any]] = SGLANG_EXTRAS | {"dimensions": 1, "is_cross_encoder_request": False}

    model: str | None = None
    text: Inputs | None = None
    input_ids: Inputs | None = None
    add_special_tokens: bool | None = None

    @model_validator(mode="after")
    def _check_one_input(self) -> Self:
        if (self.text is None) == (self.input_ids is None):
            raise ValueError("give either text or input_ids")
        return self


class Encoded(TypedDict):
    embedding: list[float]
    meta_info: dict[str, Any]


class Scoring(Foreign):
    """The query and an item, joined with nothing between, are one rendered input."""

    unsupported: ClassVar[dict[str, Any]] = SGLANG_EXTRAS | {
        "label_token_ids": [],
        "temperature": 1,
        "return_token_logprobs": False,
        "score_extraction_token": None,
        "query_embed_overrides": None,
        "item_embed_overrides": None,
    }

    model: str | None = None
    query: str | Ids | None = None
    items: str | Annotated[list[str | Ids], Bounded]
    item_first: bool = False
    apply_softmax: bool = False

    def joined(self) -> list[str | list[int]]:
        query: Any = self.query
        items: list[Any] = [self.items] if isinstance(self.items, str) else self.items
        if not query:
            return items
        if any(type(item) is not type(query) for item in items):
            raise InvalidRequest("query and items must be all text, or all token ids")
        if len(query) * len(items) > _MOST_JOINED:
            raise TooLarge("the query is too long for so many items; split the request")
        if self.item_first:
            return [item + query for item in items]
        return [query + item for item in items]


class ItemScores(TypedDict):
    object: Literal["scoring"]
    model: str
    scores: list[list[float]]
    usage: TokenUsage


class RankedDocument(TypedDict):
    index: int
    score: float
    document: NotRequired[str]
    meta_info: dict[str, Any]


class SglangError(Problem):
    object: Literal["error"]


def add_routes(app: FastAPI, service: Service) -> None:
    native = Routes(app, ERRORS)
    versioned = Routes(app, ErrorShape(SglangError, _error, {422: 400}))

    def find(http: Request, name: str | None) -> Reward:
        """Its clients say "default" for no model in particular."""
        if name == "default" and name not in service.catalog.rewards:
            name = None
        return service.find_for(http, name)

    @app.put("/classify", include_in_schema=False)
    @app.put("/encode", include_in_schema=False)
    @native.add("POST", "/encode", Encoded | list[Encoded], also={"/classify": _IS_ENCODE})
    async def sglang_encode(body: Encode, http: Request) -> Response:
        """The raw score of each input."""
        reward = find(http, body.model)
        inputs = body.input_ids if body.text is None else body.text
        assert inputs is not None
        samples = rendered_samples(service, reward, inputs, body.add_special_tokens is not False)
        _, scores = await service.numbers(http, reward, samples)
        replies = [Encoded(embedding=[score], meta_info={}) for score in scores]
        return respond(replies if is_batch(inputs) else replies[0])

    @versioned.add("POST", "/v1/classify", Listing[Classified])
    async def sglang_classify(body: Input, http: Request) -> Response:
        """As `/classify`. One logit gets a sigmoid, where SGLang's softmax would always give 1."""
        return await classified(service, http, find(http, body.model), body)

    @versioned.add("POST", "/sglang/v1/score", ItemScores, also={"/v1/score": _IS_SCORING})
    async def sglang_score(body: Scoring, http: Request) -> Response:
        """The raw score of the query with each item."""
        reward = find(http, body.model)
        if body.apply_softmax and len(label_names(reward)) == 1:
            raise InvalidRequest(f"apply_softmax: {reward.name} gives one number, whose softmax is always 1")
        samples = rendered_samples(service, reward, body.joined())
        scored, scores = await service.numbers(http, reward, samples)
        rows = [row.values for row in labelled(reward, scores, body.apply_softmax)]
        return respond(ItemScores(object="scoring", model=reward.name, scores=rows, usage=token_usage(scored)))

    @versioned.add("POST", "/sglang/v1/rerank", list[RankedDocument])
    async def sglang_rerank(body: Rerank, http: Request) -> Response:
        """Raw scores, best first. Its body is Cohere's and its reply is not, so it cannot share `/v1/rerank`."""
        reward = find(http, body.model)
        reranked = await body.rank(service, http, reward, activation=list)
        ranked = []
        for result in reranked["results"]:
            entry = RankedDocument(index=result["index"], score=result["relevance_score"], meta_info={})
            if "document" in result:
                entry["document"] = result["document"]["text"]
            ranked.append(entry)
        return respond(ranked)


def _error(error: Error, status: int) -> object:
    return {"object": "error", **problem(error, status)}
