"""Text Embeddings Inference's /predict, /rerank and /info."""

from typing import Annotated, Any, Literal, NotRequired, TypedDict

from fastapi import FastAPI, Request, Response
from pydantic import AfterValidator, Discriminator, Field, Tag

from rewardserve import __version__
from rewardserve.api.compat._activation import from_0_to_1, label_names, labelled
from rewardserve.api.compat._shared import Bounded, Foreign, Routes, has_any, rendered_samples
from rewardserve.api.errors import ErrorShape
from rewardserve.api.replies import respond
from rewardserve.api.service import Service
from rewardserve.data.item import MAX_ITEMS
from rewardserve.data.sample import Sample
from rewardserve.errors import InvalidRequest, TooLong
from rewardserve.rewards.protocol import Reward
from rewardserve.wire import Error, best_first

_ERROR_TYPES = {429: "Overloaded", 500: "Backend"}


def _shape(value: Any) -> str:
    if not isinstance(value, list):
        return "<text>"
    if value and isinstance(value[0], list):
        return "<batch>"
    return "<sequence>"


def _check_sequence(texts: list[str]) -> list[str]:
    if len(texts) not in (1, 2):
        raise ValueError("should be one text or a pair; a batch is a list of such lists")
    return texts


_Sequence = Annotated[list[str], Field(fail_fast=True), AfterValidator(_check_sequence)]
"""A rendered text, or a prompt and a completion."""


class TeiOptions(Foreign):
    raw_scores: bool = False
    truncate: bool | None = None
    """Nothing is cut on a request's say: an input that is too long is a bad item."""

    async def numbers(self, service: Service, http: Request, reward: Reward, samples: list[Sample]) -> list[float]:
        try:
            _, scores = await service.numbers(http, reward, samples)
        except TooLong as error:
            if self.truncate:
                raise TooLong(f"truncate: only the reward's own setting can cut an input here; {error}") from None
            raise
        return scores


class Parameters(Foreign):
    """What huggingface_hub's client adds."""

    function_to_apply: Literal["sigmoid", "softmax", "none"] | None = None
    top_k: int | None = Field(None, gt=0)


class Predict(TeiOptions):
    inputs: Annotated[
        Annotated[str, Tag("<text>")]
        | Annotated[_Sequence, Tag("<sequence>")]
        | Annotated[list[_Sequence], Bounded, Tag("<batch>")],
        Discriminator(_shape),
    ]
    """Two strings are one pair. A batch is a list of lists."""
    parameters: Parameters | None = None

    @property
    def is_batch(self) -> bool:
        return _shape(self.inputs) == "<batch>"

    def sequences(self) -> list[list[str]]:
        inputs: Any = self.inputs
        if isinstance(inputs, str):
            return [[inputs]]
        return list(inputs) if self.is_batch else [inputs]


class Prediction(TypedDict):
    score: float
    label: str


class RerankTexts(TeiOptions):
    query: str
    texts: Annotated[list[str], Bounded]
    return_text: bool = False


class RankedText(TypedDict):
    index: int
    score: float
    text: NotRequired[str]


class Info(TypedDict):
    model_id: str
    served_model_name: str
    model_dtype: str | None
    model_type: dict[str, dict[str, Any]]
    max_input_length: int | None
    max_client_batch_size: int
    auto_truncate: bool
    version: str


class TeiError(TypedDict):
    error: str
    error_type: str


def add_routes(app: FastAPI, service: Service) -> None:
    routes = Routes(app, ErrorShape(TeiError, _error, {503: 429}))
    _add_predict(routes, service)
    _add_rerank(routes, service)
    _add_info(routes, service)


def _add_predict(routes: Routes, service: Service) -> None:
    @routes.add("POST", "/predict", list[Prediction] | list[list[Prediction]])
    async def tei_predict(body: Predict, http: Request) -> Response:
        """Scores lie between 0 and 1, unless `raw_scores` is true."""
        reward = service.find_for(http)
        parameters = body.parameters or Parameters()
        function = "sigmoid" if len(label_names(reward)) == 1 else "softmax"
        if parameters.function_to_apply not in (None, "none", function):
            raise InvalidRequest(f"parameters.function_to_apply: {reward.name} takes {function} or none")

        def sample(texts: list[str]) -> Sample:
            if len(texts) == 2:
                return Sample(texts[0], texts[1])
            return rendered_samples(service, reward, texts[0])[0]

        samples = [sample(texts) for texts in body.sequences()]
        scores = await body.numbers(service, http, reward, samples)
        is_raw = body.raw_scores or parameters.function_to_apply == "none"
        replies = []
        for names, values in labelled(reward, scores, squash=not is_raw):
            top_labels = best_first(values, [])[: parameters.top_k]
            replies.append([Prediction(score=values[label], label=names[label]) for label in top_labels])
        return respond(replies if body.is_batch else replies[0])


def _add_rerank(routes: Routes, service: Service) -> None:
    @routes.add("POST", "/tei/rerank", list[RankedText], also={"/rerank": has_any("texts")})
    async def tei_rerank(body: RerankTexts, http: Request) -> Response:
        """The query is the prompt, and each text a completion. Best first."""
        reward = service.find_for(http)
        samples = [Sample(body.query, text) for text in body.texts]
        scores = await body.numbers(service, http, reward, samples)
        shown_scores = scores if body.raw_scores else from_0_to_1(reward, scores)
        ranked = []
        for index in best_first(scores, []):
            entry = RankedText(index=index, score=shown_scores[index])
            if body.return_text:
                entry["text"] = body.texts[index]
            ranked.append(entry)
        return respond(ranked)


def _add_info(routes: Routes, service: Service) -> None:
    @routes.add("GET", "/info", Info)
    async def tei_info(http: Request) -> Response:
        """What TEI's clients ask before they score."""
        reward = service.find_for(http)
        facts = reward.describe()
        names = label_names(reward)
        model_type = "reranker" if len(names) == 1 else "classifier"
        labels = {
            "id2label": {str(label): name for label, name in enumerate(names)},
            "label2id": {name: label for label, name in enumerate(names)},
        }
        info = Info(
            model_id=reward.name,
            served_model_name=reward.name,
            model_dtype=facts.get("dtype"),
            model_type={model_type: labels},
            max_input_length=facts.get("max_length"),
            max_client_batch_size=MAX_ITEMS,
            auto_truncate=reward.settings.truncate not in (None, "error"),
            version=__version__,
        )
        return respond(info)


def _error(error: Error, status: int) -> TeiError:
    return TeiError(error=error["message"], error_type=_ERROR_TYPES.get(status, "Validation"))
