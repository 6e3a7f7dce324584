"""Queries and documents, as rerankers take them. A query is the prompt, and a document is its completion."""

import uuid
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, NotRequired, TypedDict

from fastapi import Request
from pydantic import Field, field_validator

from rewardserve.api.compat._pooling import Options, TokenUsage, token_usage
from rewardserve.api.compat._shared import Bounded
from rewardserve.api.service import Service
from rewardserve.data.sample import Sample
from rewardserve.rewards.protocol import Reward
from rewardserve.rewards.scoring import ScoringResult
from rewardserve.wire import best_first


class PairOptions(Options):
    unsupported: ClassVar[dict[str, Any]] = Options.unsupported | {
        "instruction": "",
        "instruct": "",
        "add_special_tokens": True,
        "rank_fields": ["text"],
    }

    async def score_pairs(
        self, service: Service, http: Request, reward: Reward, queries: list[str], documents: list[str]
    ) -> tuple[ScoringResult, list[float]]:
        pairs = zip(queries, documents, strict=True)
        samples = [Sample(*pair, chat_template_kwargs=self.chat_template_kwargs) for pair in pairs]
        return await service.numbers(http, reward, samples)


class Ranked(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[dict[str, str]]


class Reranked(TypedDict):
    id: str
    model: str
    results: list[Ranked]
    usage: TokenUsage


class Rerank(PairOptions):
    query: str
    documents: Annotated[list[str | dict[str, str]], Bounded]
    top_n: int | None = Field(None, ge=0)
    return_documents: bool | None = None
    """Default: true."""

    @field_validator("documents", mode="before")
    @classmethod
    def _allow_one(cls, documents: Any) -> Any:
        return [documents] if isinstance(documents, str) else documents

    @field_validator("documents")
    @classmethod
    def _check_texts(cls, documents: list[str | dict[str, str]]) -> list[str | dict[str, str]]:
        if any(isinstance(document, dict) and "text" not in document for document in documents):
            raise ValueError("only a document's text can be ranked, and each must have one")
        return documents

    async def rank(
        self, service: Service, http: Request, reward: Reward, activation: Callable[[list[float]], list[float]]
    ) -> Reranked:
        """The order is that of the raw scores, which a sigmoid can round to ties."""
        documents = [{"text": document} if isinstance(document, str) else document for document in self.documents]
        texts = [document["text"] for document in documents]
        scored, scores = await self.score_pairs(service, http, reward, [self.query] * len(texts), texts)
        relevances = activation(scores)
        top_n = self.top_n or None  # 0 asks for all of them.
        results = []
        for index in best_first(scores, [])[:top_n]:
            result = Ranked(index=index, relevance_score=relevances[index])
            if self.return_documents is not False:
                result["document"] = documents[index]
            results.append(result)
        return Reranked(id=str(uuid.uuid4()), model=reward.name, results=results, usage=token_usage(scored))
