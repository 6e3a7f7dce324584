"""OpenAI's embeddings and its list of models, as vLLM and SGLang serve them."""

import time
from typing import Any, ClassVar, Literal, TypedDict

from fastapi import FastAPI, Request, Response

from rewardserve.api.compat._pooling import ERRORS, Encoding, Input, Listing, listing
from rewardserve.api.compat._shared import Routes
from rewardserve.api.replies import respond
from rewardserve.api.service import Service
from rewardserve.rewards.protocol import Reward


class Embeddings(Input, Encoding):
    unsupported: ClassVar[dict[str, Any]] = Input.unsupported | {"dimensions": 1, "use_activation": False}


class Embedded(TypedDict):
    index: int
    object: Literal["embedding"]
    embedding: list[float] | str


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    max_model_len: int | None


class ModelCards(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


def add_routes(app: FastAPI, service: Service) -> None:
    routes = Routes(app, ERRORS)
    started = int(time.time())

    @routes.add("POST", "/v1/embeddings", Listing[Embedded])
    async def embeddings(body: Embeddings, http: Request) -> Response:
        """The raw score as an embedding of one number, which is how verl reads it from SGLang."""
        reward = service.find_for(http, body.model)
        scored, scores = await service.numbers(http, reward, body.samples(service, reward))
        data = [{"object": "embedding", "embedding": body.encoded([score])} for score in scores]
        return listing(scored, "embd", data)

    def card(reward: Reward) -> ModelCard:
        return ModelCard(
            id=reward.name,
            object="model",
            created=started,
            owned_by="rewardserve",
            root=reward.name,
            max_model_len=reward.describe().get("max_length"),
        )

    @routes.add("GET", "/v1/models", ModelCards)
    async def openai_models() -> Response:
        """The rewards that are served. The default comes first, since clients often take the first."""
        catalog = service.catalog
        rewards = sorted(catalog.rewards.values(), key=lambda reward: reward.name != catalog.default)
        return respond(ModelCards(object="list", data=list(map(card, rewards))))
