"""What all rules share, the simple ones, and combinations."""

import json
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from pytest import approx

from tests.support import tiny
from tests.support.plain import Plain
from tests.support.servers import metric, serving

OWN = """
import os, time
def longer(completion, metadata):
    if completion == "raise": raise KeyError("boom")
    if completion == "exit": os._exit(0)
    if completion == "sleep": time.sleep(60)
    return float("nan") if completion == "nan" else len(completion) * metadata["times"]
async def asks(prompt, **rest):
    return prompt == "?"
def commas(answer, reasoning):
    return answer.count(",") + 10 * reasoning.count(",")
def calls(messages):
    return sum(len(message.get("tool_calls", [])) for message in messages)
"""


@pytest.fixture(scope="module")
def rules(tmp_path_factory, folders):
    (own := tmp_path_factory.mktemp("rules") / "own.py").write_text(OWN)
    rewards = {
        "math": {"type": "math", "timeout": 1, "workers": 2},
        "exact": {"type": "exact", "pattern": r"Answer: (\w+)", "ignore_case": True},
        "runaway": {"type": "format", "pattern": "(a+)+b", "timeout": 0.2},
        "long": {"type": "length", "limit": 4},
        "tokens": {"type": "length", "limit": 2, "slope": 3, "tokenizer": folders["bt"]},
        "own": {"type": "python", "function": f"{own}:longer", "timeout": 0.5},
        "asks": {"type": "python", "function": f"{own}:asks"},
        "commas": {"type": "python", "function": f"{own}:commas"},
        "calls": {"type": "python", "function": f"{own}:calls"},
        "code": {"type": "tests", "timeout": 1, "output_mb": 1},
        "bt": {"path": folders["bt"], "mean": 2, "std": 4},
        "orm": {"path": folders["orm"], "kind": "orm", "aggregate": "mean"},
        "cautious": {"type": "ensemble", "members": ["bt", "orm"], "spread_penalty": 2},
        "worst": {"type": "ensemble", "members": ["bt", "orm"], "combine": "min"},
        "total": {"type": "sum", "weights": {"math": 9, "bt": 0.1, "cautious": 1, "worst": -1}, "clip": [-5, 5]},
    }
    with serving(rewards) as server:
        yield server


def ask(server, model, *completions, **body):
    return server.ask(model=model, prompt="?", completions=completions, **body)


def flags(reply):
    return [detail.get("flag") for detail in reply["details"]]


def test_what_a_completion_causes_is_a_wrong_answer_and_stalls_nobody(rules):
    with ThreadPoolExecutor(1) as caller:
        slow = caller.submit(ask, rules, "math", r"\boxed{9^{9^{9^9}}}", "No idea", "", "4", reference=4)
        assert ask(rules, "math", "4", reference=4)["scores"] == [1] and rules.get("/health").status_code == 200
    assert slow.result()["scores"] == [0, 0, 0, 1] and flags(slow.result()) == [
        "timeout",
        "no_answer",
        "no_answer",
        None,
    ]
    assert flags(ask(rules, "runaway", "a" * 99, "aab")) == ["timeout", None]
    assert metric(rules, "items_total", model="math", outcome="timeout") == 1


@pytest.mark.parametrize("model", ["math", "exact", "code", "total"])
@pytest.mark.parametrize("reference", [None, "", [], {"answer": 4}])
def test_a_missing_reference_is_an_error(rules, model, reference):
    assert rules.refusal(422, model=model, prompt="?", completion="", reference=reference)["type"] == "bad_reference"


def test_exact_and_length(rules):
    reply = ask(rules, "exact", "Answer: B", "Answer: b. No, Answer: c", "b", reference="b")
    assert (reply["scores"], flags(reply)) == ([1, 0, 0], [None, None, "no_answer"])
    assert ask(rules, "long", "", "abcd", "abcdef")["scores"] == [0, 0, -0.5]
    assert ask(rules, "tokens", "~~", "~~~~")["scores"] == [0, -6]
    assert "only a reward model" in rules.refusal(422, "/render", model="long", prompt="?", completion="a")["message"]


def test_tool_calls_have_a_length_and_are_no_answer(rules):
    short, long = ask(rules, "long", tiny.tool_use("x"), tiny.tool_use("x" * 41, result="y" * 99))["scores"]
    assert short - long == 40 / 4
    assert ask(rules, "exact", tiny.tool_use("Answer: b"), reference="b")["scores"] == [0]
    assert ask(rules, "calls", tiny.tool_use("x"), "text")["scores"] == [1, 0]
    deep = ask(rules, "calls", tiny.tool_use(json.loads("[" * 600 + "]" * 600)), "text", on_error="null")
    assert deep["scores"] == [None, 0] and "nested more than 64" in deep["errors"][0]["message"]


def test_the_users_own_function(rules):
    reply = ask(rules, "own", "raise", "exit", "sleep", "nan", "abc", metadata={"times": 2}, on_error="null")
    assert reply["scores"] == [None] * 4 + [6] and ask(rules, "asks", "a")["scores"] == [1]
    assert [error["type"] for error in reply["errors"]] == ["function_failed"] * 3 + ["non_finite_score"]
    assert "KeyError: 'boom'" in reply["errors"][0]["message"]
    assert ask(rules, "commas", "<think>a, b, c</think>d, e")["scores"] == [21]


def test_a_server_of_rules_does_not_import_torch():
    script = (
        "import sys; from rewardserve.processes.private import private_server; from rewardserve.config import Config\n"
        "with private_server(Config(rewards={'m': {'type': 'math'}})) as client:\n"
        "    sys.exit(client.score('?', '4', reference=4).scores != [1] or 'torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_combinations_nest_and_run_each_part_once(rules, folders):
    before = metric(rules, "score_count", model="bt")
    reply = ask(rules, "total", "It is 4", "five", reference=4)
    for n, (answer, right) in enumerate([("It is 4", 1), ("five", 0)]):
        bt = (Plain(folders["bt"]).score("?", answer) - 2) / 4
        orm = statistics.mean(Plain(folders["orm"], per_token=True).token_probs("?", answer))
        parts = {"math": right, "bt": bt, "orm": orm, "cautious": (bt + orm) / 2 - abs(bt - orm), "worst": min(bt, orm)}
        assert reply["details"][n]["parts"] == approx(parts, abs=1e-4)
        assert reply["scores"][n] == approx(5 if right else 0.1 * bt + parts["cautious"] - parts["worst"], abs=1e-4)
    alone = sum(ask(rules, model, "It is 4", "five")["usage"]["input_tokens"] for model in ("bt", "orm"))
    assert reply["usage"]["input_tokens"] == alone and reply["details"][1]["flags"] == {"math": "no_answer"}
    assert metric(rules, "score_count", model="bt") == before + 4


def test_if_a_part_fails_the_item_fails(rules):
    reply = ask(rules, "total", "~" * 600, "4", reference=4, on_error="null")
    assert reply["scores"] == [None, 5] and reply["errors"][0]["message"].startswith("item 0: bt: it has")
    assert ask(rules, "total", "~" * 600, reference=4, truncate="completion")["details"][0]["truncated"]
