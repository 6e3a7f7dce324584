"""The failure score is for what the completion causes, and for nothing else."""

import logging

import pytest

from rewardserve import failure_log
from rewardserve.client import ServerError
from rewardserve.client.trl import RewardFunction
from rewardserve.errors import SetupError
from tests.support.servers import eventually, serving

OWN = """
import json
def score(completion, metadata):
    return metadata["weight"] * json.loads(completion)["answer"]
"""
LONG = "~" * 99


@pytest.fixture(scope="module")
def server(folders, tmp_path_factory):
    (own := tmp_path_factory.mktemp("rules") / "own.py").write_text(OWN)
    rewards = {
        "bt": {"path": folders["bt"], "max_length": 40},
        "exact": {"type": "exact"},
        "own": {"type": "python", "function": f"{own}:score"},
        "total": {"type": "sum", "weights": {"bt": 1, "exact": 1}},
        "nulls": {"type": "exact", "on_error": "null"},
    }
    with serving(
        {name: table | {"failure_score": -5, "on_empty": "error"} for name, table in rewards.items()}
    ) as server:
        yield server


@pytest.mark.parametrize(
    ("model", "item"),
    [
        ("bt", {"completion": LONG}),
        ("bt", {"completion": " "}),
        ("total", {"completion": LONG, "reference": "4"}),
        ("own", {"completion": "no JSON", "metadata": {"weight": 1}}),
        ("own", {"completion": "{}", "metadata": {"weight": 1}}),
    ],
)
def test_the_completions_fault_gets_the_failure_score(server, model, item):
    assert server.scores(model=model, prompt="?", **item) == [-5]


@pytest.mark.parametrize(
    ("model", "item"),
    [
        ("exact", {}),
        ("exact", {"completion": ""}),
        ("total", {"completion": LONG}),
        ("bt", {"prompt": LONG}),
        ("bt", {"chat_template_kwargs": {"messages": []}}),
        ("own", {"metadata": {"wieght": 1}}),
    ],
)
def test_any_other_fault_is_an_error(server, model, item):
    body = {"model": model, "prompt": "?", "completion": "4"} | item
    assert "failure_score does not apply" in server.refusal(422, **body)["message"]
    assert server.scores(on_error="null", **body) == [None]


def test_the_error_names_the_true_cause(server):
    assert server.refusal(422, model="total", prompt="?", completion=LONG)["type"] == "bad_reference"


def test_a_protocol_with_no_null_fails(server):
    assert server.scores(model="nulls", prompt="?", completions=["4"]) == [None]
    server.refusal(422, "/get_reward?model=nulls", query=["?4", "?5"], prompts=["?", "?"], labels=["4", ""])


def test_a_misspelt_column_stops_a_run(server):
    with pytest.raises(SetupError, match="reference_column is 'anwser'"):
        RewardFunction(server.url, model="exact", reference_column="anwser")(["?"], ["4"], answer=["4"])
    with pytest.raises(ServerError, match="bad_reference"):
        RewardFunction(server.url, model="exact")(["?"], ["4"], answer=["4"])


def test_the_server_and_the_adapter_log_failures_at_a_bounded_rate(monkeypatch, caplog):
    def counts(source):
        return [record.fields["items"] for record in caplog.records if record.name == f"rewardserve.{source}"]

    monkeypatch.setattr(failure_log, "_QUIET_SECONDS", 1.5)
    monkeypatch.setattr(
        "rewardserve.client.job._failures", failure_log.FailureLog(logging.getLogger("rewardserve.job"))
    )
    with serving({"long": {"type": "length", "limit": 9, "failure_score": -5, "on_empty": "error"}}) as server:
        reward = RewardFunction(server.url)
        for _ in range(10):
            assert reward(["?"] * 3, ["", "a", ""]) == [-5, 0, -5]
        eventually(lambda: sum(counts("api.service")) == sum(counts("job")) == 20)
    assert counts("job")[0] == 2 and len(counts("job")) < 5 > len(counts("api.service"))
    assert "long gave its failure score, -5, to 2 items: empty_completion" in caplog.text
