"""The app, and our own routes. Each is a thin translation onto `Service`."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from rewardserve import __version__, wire
from rewardserve.api import compat, pages, replies, requests
from rewardserve.api.admission import OPEN_PATHS
from rewardserve.api.errors import documented, handle_errors
from rewardserve.api.gate import Gate, while_connected
from rewardserve.api.replies import respond
from rewardserve.api.routing import DirectRoute
from rewardserve.api.service import Service
from rewardserve.config import ServerOptions
from rewardserve.data.sample import Sample
from rewardserve.errors import InvalidRequest, Overloaded
from rewardserve.model.arrays import sigmoid
from rewardserve.plugins import load_plugin, plugin_names
from rewardserve.rewards import scoring, voting

log = logging.getLogger(__name__)

_UNWELL: dict[int | str, dict[str, Any]] = {503: {"model": wire.ErrorReply, "description": "The message says why not."}}
_KEY_SCHEME = {"type": "http", "scheme": "bearer", "description": "The API key. A server that has none ignores this."}


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Adds the key, of which FastAPI knows nothing, since the gate checks it."""
        spec = super().openapi()
        spec["components"]["securitySchemes"] = {"key": _KEY_SCHEME}
        spec["security"] = [{"key": []}]
        for route in OPEN_PATHS.intersection(spec["paths"]):
            spec["paths"][route]["get"]["security"] = []
        return spec


def create_app(service: Service, options: ServerOptions) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        if service.recorder:
            await asyncio.to_thread(service.recorder.close)

    app = _App(
        lifespan=lifespan,
        title="rewardserve",
        version=__version__,
        summary="Scores language-model outputs with reward models.",
        generate_unique_id_function=lambda route: route.name,
        # FastAPI's own pages load their scripts from the internet.
        docs_url=None,
        redoc_url=None,
    )
    app.router.route_class = DirectRoute
    app.state.error_shapes = {}
    app.state.guests = defaultdict(list)
    app.add_middleware(Gate, options=options, metrics=service.metrics, traffic=service.traffic, catalog=service.catalog)
    handle_errors(app)
    _add_scoring(app, service)
    for name in plugin_names(compat.__name__):
        load_plugin(compat.__name__, name).add_routes(app, service)
    _add_models(app, service)
    _add_probes(app, service)
    pages.add_routes(app)
    return app


def _add_scoring(app: FastAPI, service: Service) -> None:
    async def scored(http: Request, body: requests.Request, samples: list[Sample]) -> wire.ScoreReply:
        reward = service.find(http, body.model, body.fingerprint)
        result = await service.score(http, reward, samples, body)
        return replies.score_reply(result)

    @app.post("/score", response_model=wire.ScoreReply, responses=documented())
    async def score(body: requests.ScoreRequest, http: Request) -> Response:
        """Score completions. A body in vLLM's form is answered as on `/v1/score`."""
        return respond(await scored(http, body, body.samples()))

    @app.post("/rerank", response_model=wire.RerankReply, responses=documented())
    async def rerank(body: requests.RerankRequest, http: Request) -> Response:
        """Order one prompt's completions, best first. vLLM's and TEI's bodies are answered as on their own routes."""
        reward = service.find(http, body.model, body.fingerprint)
        samples = body.samples_of(body.prompt, body.completions)
        election: dict[str, Any] = {}
        if body.vote:
            options = scoring.with_defaults(reward, body)
            with voting.reading_early(samples, options, service.central.equal_answers) as equal_answers:
                result = await service.score(http, reward, samples, body)
                counting = voting.hold_vote(samples, result, body.vote, equal_answers)
                election["weighing"], election["votes"] = await while_connected(http, counting)
        else:
            result = await service.score(http, reward, samples, body)
        reply = replies.score_reply(result)
        voters = [index for vote in election.get("votes", []) for index in vote["indices"]]
        order = list(dict.fromkeys(voters + wire.best_first(result.scores, reply.get("errors", []))))
        ranking = [wire.Rank(index=index, score=result.scores[index]) for index in order[: body.top_k]]
        return respond({"ranking": ranking, **election, **reply})

    @app.post("/compare", response_model=wire.CompareReply, responses=documented())
    async def compare(body: requests.CompareRequest, http: Request) -> Response:
        """Score a chosen and a rejected completion, as items 0 and 1."""
        samples = body.samples_of(body.prompt, [body.chosen, body.rejected])
        reply = await scored(http, body, samples)
        return respond({**_comparison(reply), **reply})

    @app.post("/render", response_model=wire.RenderReply, responses=documented())
    async def render(body: requests.ScoreRequest, http: Request) -> Response:
        """Show the exact text, token ids and positions that `/score` would score."""
        reward = service.find(http, body.model, body.fingerprint)
        if not hasattr(reward, "render"):
            raise InvalidRequest(f"{reward.name} is a {reward.kind}, and only a reward model renders")
        options = scoring.with_defaults(reward, body)
        samples = scoring.as_read(body.samples(), options)
        items = await while_connected(http, reward.render(samples, options))
        shown = [replies.rendered_item(item, index) for index, item in enumerate(items)]
        return respond(wire.RenderReply(model=reward.name, kind=reward.kind, items=shown))


def _comparison(reply: wire.ScoreReply) -> dict[str, float | None]:
    chosen, rejected = reply["scores"]
    margin = None
    if chosen is not None and rejected is not None:
        margin = chosen - rejected
    comparison = {"chosen_score": chosen, "rejected_score": rejected, "margin": margin}
    if reply["kind"] == "bt":
        comparison["probability"] = None if margin is None else float(sigmoid(margin))
    return comparison


def _add_models(app: FastAPI, service: Service) -> None:
    catalog = service.catalog

    def described(name: str) -> dict[str, Any]:
        return replies.model_info(catalog.rewards[name], catalog.default)

    @app.get("/models", response_model=wire.ModelsReply)
    async def models() -> Response:
        """List the rewards that are served."""
        return respond({"models": list(map(described, catalog.rewards))})

    @app.post("/models/{name:path}/reload", response_model=wire.ModelsReply, responses=documented())
    async def reload(name: str) -> Response:
        """Read a reward's table, weights and code anew, check them, and switch. Lists every reward that this renews."""
        renewed = await service.central.reload(catalog.find(name).name)
        fingerprints = {reward: catalog.rewards[reward].fingerprint for reward in renewed}
        log.info("reloaded", extra={"fields": fingerprints})
        descriptions = []
        for reward, scale_move in renewed.items():
            description = described(reward)
            if scale_move:
                description["scale_move"] = scale_move
            descriptions.append(description)
        return respond({"models": descriptions})


def _add_probes(app: FastAPI, service: Service) -> None:
    catalog = service.catalog

    @app.get("/health", responses=_UNWELL)
    async def health() -> wire.Status:
        """200 unless a model's worker is dead or stuck. The port opens only once all models are loaded."""
        backbones = await catalog.backbones()
        dead = [name for name, status in backbones.items() if not status.alive]
        if dead:
            raise Overloaded(f"the worker of {', '.join(dead)} has died, or is stuck")
        return wire.Status(status="ok")

    @app.get("/ready", responses=_UNWELL)
    async def ready() -> wire.Status:
        """As `/health`, and 503 from the moment that the server is told to stop."""
        service.traffic.check_open()
        return await health()

    @app.get("/metrics", name="metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def scrape() -> Response:
        """Metrics in Prometheus's text format."""
        backbones = await catalog.backbones()
        return Response(service.metrics.as_text(backbones, catalog.rewards.values()), media_type=CONTENT_TYPE_LATEST)
