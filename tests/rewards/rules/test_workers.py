"""Whatever happens to a rule's processes, an item gets its own score or a 503."""

import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.servers import eventually, running, serve_command

OWN = """
import os, pathlib, time
def same(completion, reference, metadata):
    if metadata == "twice" and not os.fork(): time.sleep(0.2)
    elif metadata not in (None, "twice"): pathlib.Path(metadata).touch(); time.sleep(25)
    return completion == reference
"""
BODY = {"prompt": "?", "completions": list("454554"), "reference": "4"}
RIGHT = [1, 0, 1, 0, 0, 1]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    (folder / "own.py").write_text(OWN)
    (folder / "rules.toml").write_text(
        "rewards.exact = { type = 'exact', workers = 1 }\nrewards.math = { type = 'math', workers = 1 }\n"
        f"rewards.own = {{ type = 'python', function = '{folder}/own.py:same', workers = 1 }}\n"
        "rewards.code = { type = 'tests', workers = 1 }"
    )
    return folder / "rules.toml"


@pytest.fixture(scope="module")
def rules(config):
    with serve_command("--config", config) as (server, process):
        yield server, psutil.Process(process.pid)


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGINT])
def test_an_idle_worker_that_is_killed_costs_nothing(rules, sent):
    server, process = rules
    workers = process.children()
    for worker in workers:
        worker.children()[0].send_signal(sent)
    eventually(lambda: not running(workers))
    for model in ("exact", "math", "own") * 2:
        assert server.scores(model=model, **BODY) == RIGHT


def test_a_worker_whose_timekeeper_is_killed_is_replaced(rules):
    server, process = rules
    workers = process.children()
    children = [child for worker in workers for child in worker.children()]
    for worker in workers:
        worker.kill()
    eventually(lambda: not running(workers))
    assert [server.scores(model=model, **BODY) for model in ("exact", "math", "own")] == [RIGHT] * 3
    eventually(lambda: not running(children))


def test_a_busy_worker_that_is_killed_gives_a_503_and_then_right_scores(rules, tmp_path):
    server, process = rules
    slow = {"model": "own", "prompt": "?", "completion": "4", "metadata": str(tmp_path / "begun")}
    with ThreadPoolExecutor(1) as caller:
        call = caller.submit(server.refusal, 503, **slow)
        eventually((tmp_path / "begun").exists)
        for child in [child for worker in process.children() for child in worker.children()]:
            child.kill()
        assert "killed" in call.result()["message"]
    assert server.scores(model="own", **BODY) == RIGHT


def test_a_second_reply_is_never_taken_for_the_next_items(rules):
    server, _ = rules
    assert server.scores(model="own", prompt="?", completion="4", reference="4", metadata="twice") == [1]
    wrong = {"model": "own", "prompt": "?", "completions": ["5"] * 3000, "reference": "4"}
    for reply in (server.post("/score", json=wrong) for _ in range(3)):
        assert reply.status_code == 503 or not any(reply.json()["scores"])
    assert server.scores(model="own", **BODY) == RIGHT


@pytest.mark.parametrize(("depth", "status"), [(0, 503), (1, 503), (2, 200)], ids=["bubblewrap", "examiner", "code"])
def test_a_sandbox_that_is_killed_is_no_wrong_answer(rules, depth, status):
    server, process = rules
    body = {"model": "code", "prompt": "?", "completion": "import time; time.sleep(1); x = 1", "reference": "assert x"}

    def sandbox():
        return [each for top in process.children() if top.name() == "bwrap" for each in (top, *top.children(True))]

    with ThreadPoolExecutor(1) as caller:
        call = caller.submit(server.post, "/score", json=body)
        eventually(lambda: len(sandbox()) == 3)
        sandbox()[depth].kill()
    assert call.result().status_code == status and call.result().json().get("scores", [1]) == [1]


def test_code_that_kills_itself_is_wrong_and_no_503(rules):
    reply = rules[0].ask(
        model="code", prompt="?", completion="import os; os.kill(os.getpid(), 9)", reference="assert x"
    )
    assert (reply["scores"], reply["details"][0]["flag"]) == ([0], "crash")


def test_a_busy_worker_does_not_outlive_a_killed_server(config, tmp_path):
    with serve_command("--config", config) as (server, process), ThreadPoolExecutor(1) as caller:
        caller.submit(server.post, "/score", json={"model": "own", "metadata": str(tmp_path / "begun"), **BODY})
        eventually((tmp_path / "begun").exists)
        helpers = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        eventually(lambda: not running(helpers), seconds=10)
