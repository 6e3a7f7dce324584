"""Cohere's rerank. vLLM has the same paths and body, so the reply and the error hold its fields too."""

import uuid
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response

from rewardserve.api.compat._activation import from_0_to_1
from rewardserve.api.compat._pairs import Rerank, Reranked
from rewardserve.api.compat._pooling import OpenaiError, problem
from rewardserve.api.compat._shared import Routes
from rewardserve.api.errors import ErrorShape
from rewardserve.api.replies import respond
from rewardserve.api.service import Service
from rewardserve.wire import Error


class CohereReranked(Reranked):
    meta: dict[str, Any]


class CohereError(OpenaiError):
    id: str
    message: str


def add_routes(app: FastAPI, service: Service) -> None:
    routes = Routes(app, ErrorShape(CohereError, _error, {422: 400}))

    async def rerank(body: Rerank, http: Request, version: str) -> Response:
        reward = service.find_for(http, body.model)
        is_raw = body.use_activation is False
        activation = list if is_raw else partial(from_0_to_1, reward)
        reply = await body.rank(service, http, reward, activation)
        return respond({**reply, "meta": {"api_version": {"version": version}}})

    @routes.add("POST", "/v1/rerank", CohereReranked)
    async def cohere_v1(body: Rerank, http: Request) -> Response:
        """Cohere's rerank. Scores lie between 0 and 1: a reward whose own do not gets a sigmoid."""
        return await rerank(body, http, "1")

    @routes.add("POST", "/v2/rerank", CohereReranked)
    async def cohere_v2(body: Rerank, http: Request) -> Response:
        """As `/v1/rerank`."""
        return await rerank(body, http, "2")


def _error(error: Error, status: int) -> CohereError:
    return CohereError(id=str(uuid.uuid4()), message=error["message"], error=problem(error, status))
