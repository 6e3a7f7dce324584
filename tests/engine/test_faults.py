"""One caller cannot hurt another, and a server that is not well says so."""

import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from pytest import approx
from safetensors.torch import load_file, save_file

from rewardserve.api import admission
from rewardserve.model.rendering.renderer import Renderer
from tests.support import tiny
from tests.support.engine import before_each_pass, model_held
from tests.support.plain import Plain
from tests.support.servers import eventually, metric, serve_command, serving

JSON = {"Content-Type": "application/json"}


@pytest.mark.parametrize(("architecture", "overlaps"), [("llama", False), ("llama", True), ("gpt_neox", False)])
def test_a_nan_fails_its_own_item_and_poisons_nothing(tmp_path, architecture, overlaps):
    plain = Plain(tiny.save(tmp_path, architecture))
    completions = ["shared ~", *(f"shared {n}" for n in range(7))]
    expected = [plain.score("?", each) for each in completions[1:]]
    weights = load_file(tmp_path / "model.safetensors")
    next(weight for name, weight in weights.items() if "embed" in name)[plain.encode("~")] = torch.nan
    save_file(weights, tmp_path / "model.safetensors")
    with serving(tmp_path, batch_tokens=32) as server:
        server.engine.runner.overlaps = overlaps
        for _ in range(2):
            scores = server.scores(prompt="?", completions=completions, on_error="null")
            assert scores == approx([None, *expected], abs=1e-4)
        error = server.refusal(422, prompt="?", completions=completions[::-1])
        assert (error["type"], error["index"]) == ("non_finite_score", 7)


def test_out_of_memory_splits_the_batch_and_at_worst_fails_one_request(folders, monkeypatch):
    room = 10

    def allocate(ids):
        if len(ids) > room:
            raise torch.OutOfMemoryError

    completions = [f"{n} four" * 9 for n in range(4)]
    expected = [Plain(folders["bt"]).score("?", each) for each in completions]
    with serving(folders["bt"]) as server:
        before_each_pass(monkeypatch, allocate)
        assert server.scores(prompt="?", completions=completions) == approx(expected, abs=1e-4)
        room = 0
        assert "out of memory" in server.refusal(503, prompt="?", completion="new")["message"]
        room = 1000
        assert server.scores(prompt="?", completion="new") == approx([Plain(folders["bt"]).score("?", "new")], abs=1e-4)
        assert server.get("/health").status_code == 200


def test_a_crash_on_one_input_spares_the_rest_of_its_batch(folders, monkeypatch):
    plain = Plain(folders["bt"])
    [fatal] = plain.encode("~")
    with serving(folders["bt"]) as server, ThreadPoolExecutor(4) as callers:
        before_each_pass(monkeypatch, lambda ids: fatal in ids and 1 / 0)
        with model_held(monkeypatch):
            calls = [callers.submit(server.post, "/score", json={"prompt": "?", "completion": x}) for x in "ab~c"]
            eventually(lambda: len(server.engine._jobs) == 4)
        assert [call.result().status_code for call in calls] == [200, 200, 500, 200]
        assert calls[3].result().json()["scores"] == approx([plain.score("?", "c")], abs=1e-4)


def test_a_dead_worker_fails_its_callers_and_the_health_check(folders, monkeypatch):
    with serving(folders["bt"]) as server:
        monkeypatch.setattr(server.engine.runner, "batch", lambda _: 1 / 0)
        for _ in range(2):
            assert "died" in server.refusal(503, prompt="?", completion="a")["message"]
        assert server.get("/health").status_code == server.get("/ready").status_code == 503


def test_a_full_queue_gives_503_and_a_busy_model_does_not_block_the_loop(folders, monkeypatch):
    body = {"prompt": "?", "completion": "~" * 50}
    with serving(folders["bt"], queue_tokens=100) as server, ThreadPoolExecutor(1) as caller:
        with model_held(monkeypatch):
            first = caller.submit(server.scores, **body)
            eventually(lambda: server.engine.queued_tokens)
            refused = server.post("/score", json=body)
            assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
            assert server.get("/health").status_code == 200
        assert first.result() == server.scores(**body)
        assert server.refusal(413, prompt="?", completions=["~" * 50] * 2)["type"] == "too_large"


def test_bodies_are_bounded_alone_and_together(folders, monkeypatch):
    body = {"prompt": "?", "completion": "a", "metadata": "x" * 600_000}
    with serving(folders["bt"], max_body_mb=1, queue_mb=1) as server, ThreadPoolExecutor(1) as caller:
        assert "over 1 MiB" in server.refusal(413, **body, reference="x" * 600_000)["message"]
        assert server.post("/score", content=(b" " * 2**16 for _ in range(17)), headers=JSON).status_code == 413
        with model_held(monkeypatch):
            first = caller.submit(server.scores, **body)
            eventually(lambda: server.engine.queued_tokens)
            assert server.refusal(503, **body)["type"] == "overloaded"
        assert first.result() == server.scores(**body)


def upload(server, length, sent):
    connection = socket.create_connection(("127.0.0.1", server.base_url.port))
    head = f"POST /score HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: {length}\r\n\r\n"
    connection.sendall(head.encode() + sent)
    return connection


def test_an_upload_that_stalls_gives_up_its_room(monkeypatch):
    monkeypatch.setattr(admission, "_STALL_SECONDS", 3)
    monkeypatch.setattr(admission, "_CROWDED_STALL_SECONDS", 1)
    body = {"prompt": "?", "completion": "a" * 2**18}
    with (
        serving({"long": {"type": "length", "limit": 2**18}}, queue_mb=1) as server,
        upload(server, 9, b"{") as small,
        upload(server, 2**20, b" " * 900_000) as large,
    ):
        eventually(lambda: server.traffic.held_bytes > 900_000)
        server.refusal(503, **body)
        assert b" 408 " in large.recv(99) and server.scores(**body) == [0]
        assert b" 408 " in small.recv(99)


def test_rendering_stops_for_a_caller_that_left(folders, monkeypatch):
    render, begun = Renderer.render, []
    body = json.dumps({"prompt": "?", "completions": ["~" * 1000] * 30, "truncate": "completion"}).encode()
    with serving(folders["bt"]) as server:
        monkeypatch.setattr(Renderer, "render", lambda *given: begun.append(time.sleep(0.1)) or render(*given))
        with upload(server, len(body), body):
            eventually(lambda: begun)
        eventually(lambda: metric(server, "requests_total", status="499"))
        so_far = len(begun)
        time.sleep(0.5)
        assert len(begun) <= so_far + 1 < 30


def test_work_for_a_caller_that_left_is_dropped(folders, monkeypatch):
    body = json.dumps({"prompt": "?", "completions": [f"{n} four" * 9 for n in range(200)]})
    head = f"POST /score HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    with serving(folders["bt"], batch_tokens=64) as server:
        engine, batches = server.engine, []
        engine.on_batch = lambda tokens, _: batches.append(tokens)
        with model_held(monkeypatch):
            with socket.create_connection(("127.0.0.1", server.base_url.port)) as connection:
                connection.sendall((head + body).encode())
                eventually(lambda: engine.queued_tokens)
            eventually(lambda: not engine.queued_tokens)
        score = server.scores(prompt="?", completion="1 four" * 9)
        assert score == approx([Plain(folders["bt"]).score("?", "1 four" * 9)], abs=1e-4)
        assert len(batches) <= 2 and 'status="499"' in server.get("/metrics").text


def test_a_stuck_worker_fails_its_callers_and_the_health_check(folders, monkeypatch):
    with serving(folders["bt"], stuck_seconds=0.3) as server, model_held(monkeypatch):
        assert "stuck" in server.refusal(503, prompt="?", completion="a")["message"]
        assert server.get("/health").status_code == 503 and metric(server, "alive") == 0


def test_sigterm_turns_ready_red_answers_what_was_accepted_and_exits_0(folders):
    with serve_command(folders["bt"], "--batch-tokens", 4) as (server, process), ThreadPoolExecutor(3) as callers:
        calls = [callers.submit(server.scores, prompt=x, completions=[n * 400 for n in "0123"]) for x in "abc"]
        eventually(lambda: metric(server, "queued_tokens") > 3 * 4 * 400)
        process.send_signal(signal.SIGTERM)
        eventually(lambda: server.get("/ready").status_code == 503)
        assert "shutting down" in server.refusal(503, prompt="?", completion="a")["message"]
        assert server.get("/health").status_code == 200 and not all(call.done() for call in calls)
        assert [len(call.result()) for call in calls] == [4, 4, 4] and process.wait(30) == 0


def test_holes_in_the_heap_go_back_to_the_system(folders, monkeypatch):
    with serving(folders["bt"]) as server:
        blocks = [b"x" * 2**20 for _ in range(256)]
        del blocks[::2]
        held = psutil.Process().memory_info().rss
        monkeypatch.setattr("rewardserve.engine.engine._RELEASE_SECONDS", 0)
        server.scores(prompt="?", completion="a")
        eventually(lambda: psutil.Process().memory_info().rss < held - 64 * 2**20)
