"""Several devices or machines, on Ray Serve. Each replica is a whole server, behind a router that only forwards."""

import asyncio
import hashlib
import logging
import os
import signal
import threading
from collections.abc import Iterable
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import aiohttp
import orjson
from prometheus_client import CONTENT_TYPE_LATEST
from prometheus_client.metrics_core import Metric
from prometheus_client.parser import text_string_to_metric_families
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from yarl import URL

from rewardserve.api.admission import Admission
from rewardserve.api.errors import plain_error_response
from rewardserve.api.logs import log_as_json
from rewardserve.api.monitoring.metrics import exposition
from rewardserve.api.server import allow_many_connections, check_exposure
from rewardserve.api.traffic import Traffic
from rewardserve.config import Config, ServerOptions, load_config
from rewardserve.errors import Overloaded, RewardserveError, SetupError, Unauthorized
from rewardserve.processes.private import child_server, with_options
from rewardserve.processes.serve import count_fronts
from rewardserve.rewards.loading import read_settings

if not find_spec("ray"):
    raise SetupError('--replicas needs the ray extra: in a clone, pip install ".[ray]"')

import ray
from ray import serve as ray_serve
from ray.exceptions import RayError
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import RayServeException

log = logging.getLogger(__name__)

# The replicas' own queues set the limits. Ray's would send a prompt's calls to other replicas, or hold them back.
_UNLIMITED = 1_000_000
_BY_HASH = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
_FORWARDED = ("method", "path", "query_string", "headers")
_FORWARDED_HEADERS = ("authorization", "content-type", "sec-fetch-site", "x-request-id")
_HOP_HEADERS = ("connection", "date", "server")
# Ray itself passes on fewer calls than these can answer.
_MOST_FRONTS = 2
_RENDERED_FIELDS = ("input", "inputs", "text", "input_ids")
_PROMPT_FIELDS = ("prompt", "prompts", "query", "queries", "text_1", "data_1", "items", "messages", *_RENDERED_FIELDS)
_OPENING_CHARACTERS = 2000


class Answer(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


class Replica:
    async def __init__(self, config: Config, folder: Path) -> None:  # type: ignore[misc]
        if folder.is_dir():  # Relative paths then mean what they meant to whoever deployed it.
            os.chdir(folder)
        if config.file and config.file.exists():  # The other replicas may have reloaded since it was read.
            rewards = {name: config.table_now(name) for name in config.rewards}
            config = config.model_copy(update={"rewards": rewards})
        if config.server.fronts is None:
            config = with_options(config, fronts=min(count_fronts(config.server), _MOST_FRONTS))
        self._server = ExitStack()
        self._url = await asyncio.to_thread(self._server.enter_context, child_server(config))
        allow_many_connections()
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),  # No limit.
            skip_auto_headers=["content-type"],
        )

    async def __call__(self, request: dict[str, Any], body: bytes) -> Answer:
        """A caller that leaves cancels this call, which closes its connection."""
        query = request["query_string"].decode("latin-1")
        url = URL(f"{self._url}{quote(request['path'])}?{query}", encoded=True)
        decoded = [(name.decode("latin-1"), value.decode(errors="replace")) for name, value in request["headers"]]
        forwarded = [(name, value) for name, value in decoded if name in _FORWARDED_HEADERS]
        try:
            async with self._session.request(
                request["method"], url, headers=forwarded, data=body, allow_redirects=False
            ) as reply:
                content = await reply.read()
                answer = Answer(reply.status, dict(reply.headers), content)
        except aiohttp.ClientError:
            refusal = plain_error_response(Overloaded("a process of the replica has died"))
            answer = Answer(refusal.status_code, dict(refusal.headers), bytes(refusal.body))
        headers = {name.lower(): value for name, value in answer.headers.items() if name.lower() not in _HOP_HEADERS}
        headers["x-replica"] = ray_serve.get_replica_context().replica_id.unique_id
        return answer._replace(headers=headers)

    async def check_health(self) -> None:
        async with self._session.get(f"{self._url}/health") as reply:
            reply.raise_for_status()

    async def __del__(self) -> None:
        """Ray calls it once the replica's requests are answered."""
        if hasattr(self, "_session"):
            await self._session.close()
            self._server.close()


class Router:
    def __init__(self, replicas: Any, options: ServerOptions) -> None:
        self._replicas = replicas
        self._admission = Admission(options, Traffic.new())

    async def __call__(self, http: Request) -> Response:
        try:
            status, headers, body = await self._admit(http)
        except RewardserveError as error:
            return plain_error_response(error)
        except ClientDisconnect:
            return Response(status_code=499)
        except (RayError, RayServeException) as error:
            return plain_error_response(Overloaded(f"a replica is gone: {type(error).__name__}"))
        return Response(body, status, headers)

    async def _admit(self, http: Request) -> Answer:
        try:
            async with self._admission.body(http) as body:
                return await self._forward(http, body)
        except Unauthorized:  # A replica refuses it too, in its route's own shape, and logs and counts that.
            return await self._forward(http, b"")

    async def _forward(self, http: Request, body: bytes) -> Answer:
        request = {name: http.scope[name] for name in _FORWARDED}
        if request["path"] == "/metrics":
            answers = await self._replicas.broadcast("__call__", request, b"").results_async(return_exceptions=True)
            scrapes = [answer for answer in answers if isinstance(answer, Answer) and answer.status == 200]
            return Answer(200, {"content-type": CONTENT_TYPE_LATEST}, exposition(_merged(scrapes)))
        if request["path"].endswith("/reload"):
            answers = await self._replicas.broadcast("__call__", request, b"").results_async()
            worst: Answer = max(answers, key=lambda answer: answer.status)
            return worst
        key = _affinity_key(body)
        replicas = self._replicas.options(session_id=key) if key else self._replicas
        answer: Answer = await replicas.remote(request, body)
        return answer


def _merged(answers: list[Answer]) -> Iterable[Metric]:
    """The replicas' metrics, each series with its replica's id as a label."""
    merged: dict[str, Metric] = {}
    for answer in answers:
        for family in text_string_to_metric_families(answer.body.decode()):
            metric = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            for sample in family.samples:
                labels = sample.labels | {"replica": answer.headers["x-replica"]}
                metric.add_sample(sample.name, labels, sample.value)
    return merged.values()


def _affinity_key(body: bytes) -> str | None:
    """Calls with one key go to one replica, so that its cache has their prompt."""
    try:
        fields = orjson.loads(body)
    except ValueError:
        return None
    prompt = _prompt_in(fields)
    return hashlib.sha256(ascii(prompt).encode()).hexdigest()[:16]


def _prompt_in(value: Any) -> Any:
    """The part of a body that stands for its prompt, in any protocol. For a rendered text, that is its opening."""
    while isinstance(value, dict):
        field = next((name for name in _PROMPT_FIELDS if value.get(name)), None)
        if field is None:
            break
        value = value[field]
        if field == "items" and isinstance(value, list):
            value = value[0]
        elif field == "messages" and isinstance(value, list):
            value = value[:-1]
        elif field in _RENDERED_FIELDS:
            value = str(value)[:_OPENING_CHARACTERS]
    return value


def application(arguments: dict[str, str]) -> Any:
    """For Ray's own tools: `serve run rewardserve.cluster:application config=FILE`."""
    config = load_config(Path(arguments["config"]), [], {})
    if not (config.server.api_key or config.server.allow_anonymous):  # The address is Ray's to set.
        raise SetupError("set REWARDSERVE_API_KEY, or allow_anonymous in the config file")
    return _application(config)


def _application(config: Config) -> Any:
    read_settings(config)
    options = config.server
    min_replicas = options.replicas or 1
    has_gpus = options.device != "cpu" and ray.is_initialized() and "GPU" in ray.cluster_resources()
    on_gpu = has_gpus or options.device not in ("auto", "cpu")
    gpus_per_replica = options.replica_gpus if on_gpu else 0
    scaling = {
        "min_replicas": min_replicas,
        "max_replicas": max(min_replicas, options.max_replicas or 0),
        "target_ongoing_requests": 64,
    }
    replicas = ray_serve.deployment(
        Replica,
        autoscaling_config=scaling,
        max_ongoing_requests=_UNLIMITED,
        graceful_shutdown_timeout_s=600,
        health_check_period_s=2,  # Ray replaces a replica after three failures, and until then its callers get 503s.
        request_router_config=RequestRouterConfig(request_router_class=_BY_HASH),  # type: ignore[arg-type]
        ray_actor_options={"num_cpus": options.replica_cpus, "num_gpus": gpus_per_replica},
        logging_config={"enable_access_log": False},
    )
    router = ray_serve.deployment(
        Router,
        num_replicas=min_replicas,
        max_ongoing_requests=_UNLIMITED,
        graceful_shutdown_timeout_s=600,
        ray_actor_options={"num_cpus": 0},
        logging_config={"enable_access_log": False},
    )
    return router.bind(replicas.bind(config, Path.cwd()), options)


def serve(config: Config) -> None:
    """On the cluster that RAY_ADDRESS names, or else on the one that runs on this machine."""
    options = config.server
    log_as_json(options.log_level)
    check_exposure(options)
    try:
        ray.init(os.environ.get("RAY_ADDRESS", "auto"))
    except ConnectionError:
        raise SetupError("--replicas needs a Ray cluster: run `ray start --head`, or set RAY_ADDRESS") from None
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    ray_serve.start(http_options={"host": options.host, "port": options.port, "keep_alive_timeout_s": 600})
    try:
        ray_serve.run(_application(config), name="rewardserve", route_prefix="/")
    except RuntimeError as error:
        raise SetupError(f"the replicas did not start: {error}") from None
    signal.signal(signal.SIGINT, lambda *_: stop.set())
    log.info("listening on http://%s:%d", options.host, options.port)
    stop.wait()
    ray_serve.delete("rewardserve")
