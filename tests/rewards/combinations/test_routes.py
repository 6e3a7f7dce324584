"""One server for a data set that mixes tasks."""

import asyncio
import json
import math
import random
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from pytest import approx

from rewardserve.client import trl, verl
from tests.support.plain import Plain
from tests.support.servers import metric, serving

OWN = """
import numpy
def seen(metadata, answer):
    return {"score": len(answer), "saw": metadata, "odd": numpy.float32("nan")}
def pair(answer):
    return 1, {"huge": answer * 100_000}
"""


@pytest.fixture(scope="module")
def mixed(folders, tmp_path_factory):
    (own := tmp_path_factory.mktemp("own") / "own.py").write_text(OWN)
    rewards = {
        "helpful": {"path": folders["bt"], "max_length": 60, "failure_score": -9},
        "correct": {"type": "exact"},
        "seen": {"type": "python", "function": f"{own}:seen", "workers": 1},
        "pair": {"type": "python", "function": f"{own}:pair", "workers": 1},
        "chat": {"type": "sum", "weights": {"helpful": 2, "seen": 1}, "reasoning": "drop"},
        "level": {"type": "route", "by": "level", "routes": {"2": "correct", "true": "seen"}, "otherwise": "helpful"},
        "task": {"type": "route", "by": "task", "routes": {"math": "correct", "chat": "chat", "other": "level"}},
        "total": {"type": "sum", "weights": {"task": 1, "seen": 0.5}, "default": True, "failure_score": -5},
    }
    with serving(rewards) as server:
        yield server


def test_each_row_gets_its_own_parts_score_and_no_other_part_runs(mixed, folders):
    plain, chance = Plain(folders["bt"]), random.Random(0)
    items, expected = [], []
    for n in range(60):
        task, level = chance.choice(["math", "chat", "other"]), chance.choice([2, 2.0, "2", True, 7, None])
        answer = chance.choice(["4", "five"])
        item = {
            "prompt": f"{n}?",
            "completion": f"<think>a</think>{answer}",
            "metadata": {"task": task, "level": level},
        }
        if task == "chat":
            score = 2 * plain.score(f"{n}?", answer) + len(answer)
        elif task == "math" or level in (2, "2"):
            item["reference"], score = "4", float(answer == "4")
        else:
            score = len(answer) if level is True else plain.score(f"{n}?", item["completion"])
        items.append(item)
        expected.append(score + len(answer) / 2)
    before = (
        metric(mixed, "items_total", model="correct"),
        metric(mixed, "route_items_total", model="task", route="chat"),
    )
    assert mixed.scores(items=items) == approx(expected, abs=2e-4)
    assert metric(mixed, "items_total", model="correct") - before[0] == sum("reference" in item for item in items)
    chats = sum(item["metadata"]["task"] == "chat" for item in items)
    assert metric(mixed, "route_items_total", model="task", route="chat") - before[1] == chats
    assert metric(mixed, "route_score_count", model="level", route="otherwise") > 0


def test_details_show_the_route_the_parts_and_a_functions_own(mixed):
    metadata = {"task": "other", "level": True}
    extra = {"saw": metadata, "odd": None}
    [routed], [own] = (
        mixed.ask(model=m, prompt="?", completion="ab", metadata=metadata)["details"] for m in ("task", "seen")
    )
    assert routed == {"truncated": False, "route": "other", "parts": {"seen": 2, "level": 2}, "extras": {"seen": extra}}
    assert own["extra"] == extra
    reply = mixed.ask(model="pair", prompt="?", completion="ab")
    assert reply["scores"] == [1] and len(reply["details"][0]["extra"]["text"]) == 65_536


@pytest.mark.parametrize("metadata", [None, "math", {}, {"task": "Maths"}, {"task": ["math"]}])
def test_an_unknown_route_is_never_the_completions_fault(mixed, metadata):
    items = [
        {"prompt": "?", "completion": "4", "reference": "4", "metadata": each} for each in ({"task": "math"}, metadata)
    ]
    error = mixed.refusal(422, items=items)
    assert (error["type"], error["index"]) == ("unknown_route", 1) and "failure_score does not" in error["message"]
    assert mixed.scores(items=items, on_error="null") == [1.5, None]
    assert "Maths" not in mixed.get("/metrics").text


def test_metadata_may_be_json_in_a_string(mixed):
    assert mixed.scores(model="level", prompt="?", completion="4", reference="4", metadata='{"level": 2}') == [1]
    named = trl.RewardFunction(mixed.url, model="level", columns=["level"])
    assert named(["?"], ["4"], reference=["4"], level=[2], metadata=["a note"]) == [1]


def test_a_route_without_a_failure_score_takes_its_parts(mixed):
    items = [{"prompt": "?", "completion": "~" * 99, "reference": "4", "metadata": {"level": n}} for n in (2, 3)]
    assert mixed.scores(model="level", items=items) == [0, -9]
    assert mixed.refusal(422, model="level", items=items, on_error="fail")["index"] == 1
    assert mixed.ask("/slime?model=level", prompt="?", response="~" * 99, metadata={"level": 3}) == -9


def test_trls_adapters_pass_the_columns_and_log_the_parts(mixed):
    rows = {"prompts": ["?"] * 3, "completions": ["4", "~" * 99, "ab"], "reference": ["4", None, None]}
    rows |= {"task": ["math", "chat", "other"], "metadata": [None, None, {"level": True}], "image": [object()] * 3}
    for adapter, wait in ((trl.RewardFunction, list), (trl.AsyncRewardFunction, asyncio.run)):
        logged = {}
        own = {"completion_ids": [[1]] * 3, "trainer_state": object()}
        own["log_metric"] = lambda name, value, logged=logged: logged.setdefault(name, []).append(value)
        assert wait(adapter(mixed.url, model="total")(**rows, **own)) == [1.5, -5, 3]
        parts = {"correct": [1], "task": [1, 2], "seen": [1, 2], "level": [2]}
        assert logged == {"rewards/total/failed": [0, 1, 0]} | {f"rewards/total/parts/{n}": v for n, v in parts.items()}
    assert trl.RewardFunction(mixed.url, model="level", columns=["task"])(["?"], ["ab"], task=["a"], level=[True]) != [
        2
    ]


def test_an_old_trl_in_several_processes_is_given_the_same_names_in_each(mixed, monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", SimpleNamespace(__version__="1.13.0"))
    monkeypatch.setenv("WORLD_SIZE", "2")
    logged = {}
    trl.RewardFunction(mixed.url)(["?"], ["4"], task=["chat"], log_metric=logged.__setitem__)
    assert logged == {"rewards/rewardserve/failed": 0}


def test_verls_adapter_passes_extra_info_and_gives_every_part(mixed):
    row = {
        "data_source": "x",
        "ground_truth": "4",
        "extra_info": {"prompt": "?", "task": "other", "level": np.int64(2)},
    }
    result = asyncio.run(verl.compute_score(solution_str="4", **row, url=mixed.url, model="task"))
    parts = {"correct": 1, "level": 1, "chat": math.nan, "helpful": math.nan, "seen": math.nan}
    assert result == approx({"score": 1, "failed": 0} | {f"parts/{n}": v for n, v in parts.items()}, nan_ok=True)


def test_score_routes_a_file_by_its_column(mixed, tmp_path):
    (rows := tmp_path / "rows.csv").write_text(
        "Prompt;Completion;Reference;Task;Level\n?;4;4;math;\n?;abc;;other;TRUE\n?;5;4;other;2"
    )
    command = [sys.executable, "-m", "rewardserve", "score", str(rows), "--url", mixed.url, "--model", "task"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert [json.loads(line)["score"] for line in lines] == [1, 3, 0]
