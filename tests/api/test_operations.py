"""Swaps, the key, the log, the spec under generated requests, and the stress checks."""

import json
import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from pytest import approx
from starlette.applications import Starlette
from starlette.routing import Route

from rewardserve import client
from rewardserve.api.server import check_exposure, in_thread
from rewardserve.api.traffic import Traffic
from rewardserve.config import ServerOptions
from rewardserve.errors import SetupError
from tests.support import tiny
from tests.support.engine import model_held
from tests.support.paths import ROOT
from tests.support.plain import Plain
from tests.support.servers import Client, eventually, metric, serve_command, serving
from tests.support.spoiling import change_weights

BODY = {"prompt": "?", "completion": "a"}


def test_a_swap_renews_what_is_built_on_the_weights_and_frees_the_old_ones(tmp_path, monkeypatch, real_collector):
    old = Plain(tiny.save(tmp_path)).score("?", "a")
    rewards = {
        "my/rm": tmp_path,
        "long": {"type": "length", "limit": 9},
        "sum": {"type": "sum", "weights": {"my/rm": 2, "long": 1}},
    }
    with serving(rewards) as server, ThreadPoolExecutor(2) as callers:
        before, engine = server.models(), weakref.ref(server.engine)
        new = Plain(tiny.save(tmp_path, seed=1)).score("?", "a")
        with model_held(monkeypatch):
            under_way = callers.submit(server.ask, model="sum", **BODY)
            eventually(lambda: engine().queued_tokens)
            swap = callers.submit(client.Client(server.url).reload, "my/rm")
        assert list(swap.result()) == ["my/rm", "sum"] and engine() is None
        assert under_way.result()["scores"] == approx([2 * old], abs=1e-4)
        assert under_way.result()["fingerprint"] == before["sum"]["fingerprint"]
        batches, after = metric(server, "batch_tokens_count"), server.models()
        assert server.scores(model="sum", fingerprint=after["sum"]["fingerprint"], **BODY) == approx(
            [2 * new], abs=1e-4
        )
        assert metric(server, "batch_tokens_count") == batches + 1
        stale = before["sum"]["fingerprint"]
        assert server.refusal(409, model="sum", fingerprint=stale, **BODY)["type"] == "other_weights"
        server.refusal(409, f"/slime?model=sum&fingerprint={stale}", prompt="?", response="a")
        assert server.post("/slime?model=sum", json={"prompt": "?", "response": "a"}).headers["x-fingerprint"] != stale
        server.refusal(404, "/models/other/reload")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: (path / "model.safetensors").write_bytes(b"half"), "cannot load"),
        (
            lambda path: change_weights(path, lambda weights: weights["score.weight"].fill_(torch.nan)),
            "no finite score",
        ),
        (lambda path: tiny.save(path, head="token", labels=2), "now holds a prm"),
        (shutil.rmtree, "is no folder"),
    ],
)
def test_a_bad_checkpoint_leaves_the_old_one_serving(tmp_path, damage, words):
    expected = Plain(tiny.save(path := tmp_path / "model")).score("?", "a")
    with serving(path) as server:
        damage(path)
        assert words in server.refusal(422, "/models/only/reload")["message"]
        assert server.scores(**BODY) == approx([expected], abs=1e-4) and server.get("/ready").status_code == 200


def test_beyond_loopback_it_needs_a_key_or_a_waiver():
    for host in ("0.0.0.0", "::", "", "192.0.2.1"):
        with pytest.raises(SetupError, match="--allow-anonymous"):
            check_exposure(ServerOptions(host=host))
    for options in ({"host": "localhost"}, {"host": "::", "api_key": "k"}, {"host": "::", "allow_anonymous": True}):
        check_exposure(ServerOptions(**options))


def test_the_key_guards_all_but_probes_and_the_log_holds_no_text(folders):
    with serve_command(folders["bt"], "--api-key", "sesame", "--log-level", "debug") as (server, process):
        assert [server.get(path).status_code for path in ("/health", "/ready", "/metrics", "/", "/models")] == [
            200
        ] * 4 + [401]
        for header in ("", "Bearer sesam", "Basic sesame"):
            server.headers["Authorization"] = header
            assert (
                server.refusal(401, **BODY)["type"]
                == server.refusal(401, "/models/bt/reload")["type"]
                == "unauthorized"
            )
        assert client.Client(server.url, api_key="sesame").score("private", "words").scores
        server.headers.update({"Authorization": "Bearer sesame", "X-Request-Id": "mine-1"})
        assert server.post("/score", json={"prompt": "private", "private": 1}).headers["x-request-id"] == "mine-1"
        assert metric(server, "errors_total", type="unauthorized") == 7
        process.terminate()
        log = process.stderr.read()
    lines = [json.loads(line) for line in log.splitlines()]
    assert "private" not in log and "sesam" not in log and all(line["request_id"] for line in lines)
    assert next((line["status"], line["error"]) for line in lines if line["request_id"] == "mine-1") == (
        422,
        "invalid_request",
    )


@pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")  # From importing Ray.
def test_the_clusters_router_reads_no_body_without_the_key():
    from rewardserve.cluster import Router

    class Replicas:
        async def remote(self, request, body):
            bodies.append(body)
            return 401, {}, b""

    bodies, router = [], Router(Replicas(), ServerOptions(api_key="k", max_body_mb=1))
    app = Starlette(routes=[Route("/score", router.__call__, methods=["POST"])])
    with in_thread(app, ServerOptions(port=0), Traffic.new()) as url, Client(url) as caller:
        assert caller.post("/score", content=b"unread").status_code == 401
        caller.post("/score", content=b"read", headers=(key := {"Authorization": "Bearer k"}))
        assert caller.post("/score", content=bytes(2**20 + 1), headers=key).status_code == 413
    assert bodies == [b"", b"read"]


def test_nesting_is_bounded_and_other_sites_pages_are_refused(server):
    deep = json.loads("[" * 65 + "]" * 65)
    assert "nested more than 64" in server.refusal(422, **BODY, reference=deep)["message"]
    assert server.scores(**BODY, reference=deep[0])
    assert server.post("/models/bt/reload", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 422


def test_no_request_that_the_spec_suggests_gives_a_500(server, tmp_path):
    command = [
        Path(sys.executable).with_name("schemathesis"),
        "run",
        ROOT / "openapi/rewardserve.json",
        "--url",
        server.url,
    ]
    command += ["--checks", "not_a_server_error,response_schema_conformance,status_code_conformance"]
    done = subprocess.run(
        [*command, "--seed", "0", "--max-examples", "25", "--phases", "examples,fuzzing"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
