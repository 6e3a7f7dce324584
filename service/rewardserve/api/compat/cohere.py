"""Cohere's rerank, with the query as the prompt and each document as a completion."""

import uuid
from typing import Annotated, Any, NotRequired

from fastapi import FastAPI, Request, Response
from pydantic import Field
from typing_extensions import TypedDict

from rewardserve.api.compat._shared import Bounded, Foreign
from rewardserve.api.errors import documented
from rewardserve.api.replies import respond
from rewardserve.api.service import Service
from rewardserve.data.sample import Sample
from rewardserve.errors import InvalidRequest
from rewardserve.model.arrays import sigmoid
from rewardserve.rewards.protocol import Reward
from rewardserve.wire import Error, best_first

_PROBABILITIES = ("orm", "prm", "verifier", "pairwise", "math", "exact", "format", "tests")


class Rerank(Foreign):
    model: str | None = None
    query: str
    documents: Annotated[list[str | dict[str, str]], Bounded]
    top_n: int | None = Field(None, ge=0)
    return_documents: bool | None = None
    rank_fields: list[str] | None = None


class Ranked(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[dict[str, str]]


class Reranked(TypedDict):
    id: str
    results: list[Ranked]
    meta: dict[str, Any]


class CohereError(TypedDict):
    id: str
    message: str


def add_routes(app: FastAPI, service: Service) -> None:
    async def rerank(body: Rerank, http: Request) -> Response:
        """Cohere's rerank. Scores lie between 0 and 1: a reward whose own do not gets a sigmoid."""
        reward = service.find_for(http, body.model)
        documents = [each if isinstance(each, dict) else {"text": each} for each in body.documents]
        if body.rank_fields not in (None, ["text"]) or not all("text" in each for each in documents):
            raise InvalidRequest("only a document's text can be ranked, and each must have one")
        _, scores = await service.numbers(http, reward, [Sample(body.query, each["text"]) for each in documents])
        results = []
        for index in best_first(scores, [])[: body.top_n or None]:
            results.append(Ranked(index=index, relevance_score=_relevance(reward, scores[index])))
            if body.return_documents:
                results[-1]["document"] = documents[index]
        version = {"api_version": {"version": http.url.path.split("/")[-2].removeprefix("v")}}
        return respond(Reranked(id=str(uuid.uuid4()), results=results, meta=version))

    for version in ("v1", "v2"):
        path, errors = f"/{version}/rerank", documented(CohereError, invalid=400)
        app.post(path, name=f"cohere_{version}", response_model=Reranked, responses=errors, tags=["compatibility"])(
            rerank
        )
        app.state.error_shapes[path] = _error


def _relevance(reward: Reward, score: float) -> float:
    settings = reward.settings
    if reward.kind in _PROBABILITIES and (settings.mean, settings.std) == (0, 1):
        return min(max(score, 0), 1)  # A failure score may lie outside.
    return float(sigmoid(score))


def _error(error: Error, status: int) -> tuple[object, int]:
    return CohereError(id=str(uuid.uuid4()), message=error["message"]), 400 if status == 422 else status
