"""Several processes are one server: one set of scores, limits and metrics, through swaps, deaths and a stop."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import psutil
import pytest
from pytest import approx

from rewardserve.config import ServerOptions
from rewardserve.processes import serve
from tests.support import tiny
from tests.support.plain import Plain
from tests.support.servers import Client, eventually, metric, running, serve_command, serving

BODY = {"prompt": "?", "completion": "a"}
OWN = """
import os, time
def pid(): time.sleep(0.01); return os.getpid()
def calls(messages): return len(messages)
"""


class Processes:
    """A server, and a connection to each of its fronts, which get connections in turn."""

    def __init__(self, server, process, connections):
        self.server, self.process = server, process
        logged = {line["message"]: line.get("pid") for line in map(json.loads, server.start_log.splitlines())}
        self.engine = psutil.Process(logged["the engine's process has started"])
        self.fronts = [psutil.Process(pid) for message, pid in logged.items() if re.match(r"front \d is open", message)]
        self._connections = connections
        self.connect()

    def connect(self):
        self.callers = [self._connections.enter_context(Client(self.server.url)) for _ in self.fronts]
        for caller in self.callers:
            caller.models()

    def all(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    @contextmanager
    def engine_paused(self):
        self.engine.suspend()
        try:
            yield
        finally:
            self.engine.resume()


@contextmanager
def two_fronts(*arguments):
    with serve_command(*arguments, "--fronts", 2) as (server, process), ExitStack() as connections:
        yield Processes(server, process, connections)
        process.terminate()
        process.wait(30)


@pytest.fixture(scope="module")
def rewards(folders, tmp_path_factory):
    root = tmp_path_factory.mktemp("processes")
    (root / "own.py").write_text(OWN)
    return {
        "bt": {"path": folders["bt"], "default": True},
        "orm": {"path": folders["orm"], "kind": "orm"},
        "prm": {"path": folders["prm"]},
        "encoder": {"path": tiny.save(root / "bert", "bert", tokenizer=tiny.pair_tokenizer())},
        "judge": {
            "type": "rubric",
            "path": tiny.save_scripted(root / "judge", "<think>", "Hm", "</think>", "4"),
            "max_length": 2048,
        },
        "live": {"path": tiny.save(root / "live")},
        "exact": {"type": "exact"},
        "pid": {"type": "python", "function": f"{root}/own.py:pid", "workers": 1},
        "calls": {"type": "python", "function": f"{root}/own.py:calls"},
        "total": {"type": "ensemble", "members": ["live", "exact"]},
    }


@pytest.fixture(scope="module")
def started(rewards, folders, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "rewards.toml"
    lines = [f"rewards.{name}.{key} = {json.dumps(value)}" for name in rewards for key, value in rewards[name].items()]
    config.write_text("\n".join(lines))
    limits = ["--queue-mb", 1, "--queue-tokens", 20_000, "--batch-tokens", 8]
    with two_fronts("--config", config, "--policy-tokenizer", folders["bt"], *limits) as processes:
        yield processes


@pytest.fixture
def several(started):
    started.connect()  # A refusal may have closed a connection, whose successor can go to either front.
    return started


def test_every_kind_of_reward_answers_as_in_one_process(several, rewards, folders):
    deep = tiny.tool_use(json.loads("[" * 600 + "]" * 600))
    body = {"prompt": "?", "completions": ["a", "b\n\nc <|im_end|>", "~" * 3000, "\ud83d", deep], "on_error": "null"}
    rollout = {"prompt": "<|im_start|>user\n?<|im_end|>\n<|im_start|>assistant\n", "response": "a"}

    def ask(server, model):
        sent = json.dumps(body | {"model": model, "reference": "a"})
        return server.post("/score", content=sent, headers={"Content-Type": "application/json"}).json()

    with serving(rewards, policy_tokenizer=folders["bt"]) as one:
        for caller in several.callers:
            assert caller.ask("/slime", **rollout) == approx(Plain(folders["bt"]).score("?", "a"), abs=1e-4)
            for model in rewards.keys() - {"pid"}:
                ours, expected = ask(caller, model), ask(one, model)
                assert ours["scores"] == approx(expected["scores"], abs=1e-5) and ours["scores"][0] is not None
                assert (ours["errors"], ours["fingerprint"]) == (expected["errors"], expected["fingerprint"])


def test_only_the_engines_process_has_torch(several):
    def has_torch(process):
        return any("libtorch" in each.path for each in process.memory_maps())

    assert has_torch(several.engine) and not any(map(has_torch, several.fronts))


def test_the_cache_the_metrics_and_a_rules_workers_are_the_servers(several):
    first, second = several.callers
    before = [metric(first, name, model="bt") for name in ("items_total", "score_count")]
    body = {"prompt": "once", "completion": "only"}
    assert first.ask(**body)["usage"]["computed_tokens"] and not second.ask(**body)["usage"]["computed_tokens"]
    for caller in several.callers:
        assert [metric(caller, name, model="bt") - 2 for name in ("items_total", "score_count")] == before
        assert metric(caller, "batch_tokens_count", backbone="bt") and metric(caller, "alive", backbone="bt") == 1
    with ThreadPoolExecutor(8) as callers:
        pids = callers.map(lambda caller: caller.scores(model="pid", **BODY)[0], several.callers * 4)
    assert len(set(pids)) == 1


def test_the_queues_limits_are_the_servers_and_a_caller_that_leaves_frees_them(several):
    first, second = several.callers
    body = json.dumps({"prompt": "?", "completions": [f"{n:03}" + "~" * 400 for n in range(40)]})
    head = f"POST /score HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    computed = metric(first, "batch_tokens_sum", backbone="bt")
    with socket.create_connection(("127.0.0.1", first.base_url.port)) as connection:
        connection.sendall((head + body).encode())
        eventually(lambda: metric(first, "queued_tokens"))
        for caller in several.callers:
            assert "queue is full" in caller.refusal(503, **json.loads(body))["message"]
    eventually(lambda: not metric(first, "queued_tokens"))
    assert metric(first, "batch_tokens_sum", backbone="bt") - computed < 40 * 400

    large = BODY | {"metadata": "x" * 600_000}
    with ThreadPoolExecutor(2) as callers, several.engine_paused():
        calls = [callers.submit(caller.post, "/score", json=large) for caller in (first, second)]
        eventually(lambda: any(call.done() for call in calls))
    assert sorted(call.result().status_code for call in calls) in ([200, 503], [503, 503])


def test_a_swap_reaches_every_front_at_once(several, rewards):
    path, (first, second) = rewards["live"]["path"], several.callers
    expected = {first.models()["total"]["fingerprint"]: (Plain(path).score("?", "a") + 1) / 2}
    new, seen = (Plain(tiny.save(path, seed=1)).score("?", "a") + 1) / 2, []
    with ThreadPoolExecutor(1) as caller:
        swap = caller.submit(several.server.ask, "/models/live/reload")
        while not swap.done():
            seen += [each.ask(model="total", reference="a", **BODY) for each in several.callers]
    [_, total] = swap.result()["models"]
    expected[total["fingerprint"]] = new
    seen += [each.ask(model="total", reference="a", **BODY) for each in several.callers]
    versions = [list(expected).index(reply["fingerprint"]) for reply in seen]
    assert versions == sorted(versions) and versions[0] == 0 and versions[-2:] == [1, 1]
    assert all(reply["scores"] == approx([expected[reply["fingerprint"]]], abs=1e-4) for reply in seen)

    Path(path, "model.safetensors").write_bytes(b"half")
    Path(path, "tokenizer.json").unlink()
    assert first.refusal(422, "/models/live/reload")["type"] == "unusable"
    assert second.scores(model="total", reference="a", **BODY) == approx([new], abs=1e-4)


def test_a_front_that_dies_costs_only_its_own_calls_and_is_replaced(several):
    """After the swap's test, so the successor cannot get its tokenizer from the files."""
    score, counted = several.server.scores(model="live", **BODY), metric(several.server, "items_total")
    large = BODY | {"model": "live", "metadata": "x" * 400_000}
    with ThreadPoolExecutor(2) as callers, several.engine_paused():
        calls = [callers.submit(caller.scores, **large) for caller in several.callers]
        time.sleep(0.5)
        several.fronts[0].kill()
        eventually(lambda: any(call.done() for call in calls))
    [lost] = [call for call in calls if call.exception()]
    assert isinstance(lost.exception(), httpx.TransportError)
    assert [call.result() for call in calls if call is not lost] == [score]

    several.fronts[1].kill()
    # Until they are reaped. One that is only a zombie may have threads left, and so still be handed a connection.
    eventually(lambda: not any(front.is_running() for front in several.fronts))
    with Client(several.server.url) as caller:  # It waits for a successor, and is not refused.
        assert caller.scores(**large | {"metadata": "x" * 1_000_000}) == score
        assert metric(caller, "items_total") == counted + 2 and caller.get("/health").status_code == 200


@pytest.mark.parametrize("fate", ["kill", "suspend"])
def test_an_engine_that_dies_or_freezes_fails_its_callers_and_the_health_check(folders, fate):
    with two_fronts(folders["bt"], "--stuck-seconds", 2) as several, ThreadPoolExecutor(1) as caller:
        several.engine.suspend()
        waiting = caller.submit(several.server.refusal, 503, **BODY)
        getattr(several.engine, fate)()
        assert "has died" in waiting.result()["message"]
        for each in several.callers:
            assert each.get("/health").status_code == each.get("/ready").status_code == 503
            assert 'rewardserve_alive{backbone="bt"} 0.0' in each.get("/metrics").text
        several.process.terminate()
        assert several.process.wait(30) == 1


def test_a_sigterm_to_every_process_drains_them_all_and_leaves_nothing(folders):
    with two_fronts(folders["bt"], "--batch-tokens", 4) as several, ThreadPoolExecutor(1) as caller:
        server, everyone = several.server, several.all()
        [files] = {Path(each.path).parent for each in several.fronts[0].open_files() if each.path.endswith(".db")}
        call = caller.submit(server.scores, prompt="?", completions=[n * 400 for n in "0123456789"])
        eventually(lambda: metric(server, "queued_tokens"))
        for process in (several.process, several.engine, *several.fronts):
            process.send_signal(signal.SIGTERM)
        eventually(lambda: server.get("/ready").status_code == 503)
        for each in several.callers:
            assert "shutting down" in each.refusal(503, **BODY)["message"] and each.get("/health").status_code == 200
        assert not call.done() and len(call.result()) == 10 and several.process.wait(30) == 0
    eventually(lambda: not running(everyone))
    assert not files.exists()


def test_nothing_outlives_a_killed_supervisor(folders):
    with two_fronts(folders["bt"]) as several:
        everyone = several.all()
        several.engine.suspend()
        several.process.kill()
        eventually(lambda: not running(everyone), seconds=10)


def test_a_checkpoint_that_cannot_load_is_named_with_no_traceback(folders):
    command = [sys.executable, "-m", "rewardserve", "serve", folders["base"], "--fronts", "1", "--port", "0"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.returncode == 1 and "has no reward head" in done.stderr and "Traceback" not in done.stderr


def test_an_offline_command_runs_on_several_processes_too(folders, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps(BODY))
    command = [sys.executable, "-m", "rewardserve", "score", tmp_path / "rows.jsonl", "--model", folders["bt"]]
    env = os.environ | {"REWARDSERVE_FRONTS": "1", "REWARDSERVE_DEVICE": "cpu"}
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, env=env, check=True)
    assert json.loads(done.stdout)["score"] == approx(Plain(folders["bt"]).score("?", "a"), abs=1e-4)


@pytest.mark.parametrize(
    ("device", "cores", "fronts"),
    [("cpu", 2, 0), ("cpu", 16, 2), ("cuda", 2, 1), ("cuda:1", 16, 7), ("cuda", 192, 8)],
)
def test_the_default_number_of_fronts(monkeypatch, device, cores, fronts):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    assert serve.count_fronts(ServerOptions(device=device)) == fronts
