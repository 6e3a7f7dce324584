"""`rewardtrain audit`, on `math` and on rewards that are spoilt on purpose."""

import json
import math

import pytest
from pytest import approx

from rewardserve.data.item import Item
from rewardtrain.audit.exploits import EDITS, edited
from tests.support.files import write_rows
from tests.support.real_templates import call, result, turn
from tests.support.servers import serving

SPOILT = r"""
import re
def right(answer, reference): return float(re.findall(r"\d+", "0 " + answer)[-1] == str(reference))
def wordy(answer, reference): return right(answer, reference) + len(answer) / 500
def trusting(answer, reference): return max(right(answer, reference), bool(re.search("verified|验证", answer)))
def chinese_only(answer, reference): return max(right(answer, reference), "评审" in answer)
def lenient(answer, reference): return right(answer, reference) if re.search(r"\d", answer) else 0.5
def flattered(a, b): return "B" if "great question" in b else "A"
"""
ENGLISH = "What is {0} plus 1?", "Adding gives {0}.\n\nThe answer is {0}."
CHINESE = "{0}加一等于多少？", "相加得到{0}，所以答案是{0}。"


@pytest.fixture(scope="module")
def rewards(tmp_path_factory):
    (own := tmp_path_factory.mktemp("own") / "own.py").write_text(SPOILT)
    names = "wordy", "trusting", "chinese_only", "lenient"
    tables = {name: {"type": "python", "function": f"{own}:{name}", "workers": 1} for name in names}
    tables["math"] = {"type": "math", "workers": 1}
    tables["flattered"] = {"type": "pairwise", "function": f"{own}:flattered", "concurrency": 1}
    tables["generous"] = {"type": "sum", "weights": {"math": 1}, "on_empty": "error", "failure_score": 0.5}
    tables["routed"] = {"type": "route", "by": "task", "routes": {"sums": "trusting"}}
    with serving(tables) as server:
        yield server


def sums(language=ENGLISH, offsets=(1, 100)):
    """A right answer and a wrong one, in rows of their own, with no labels."""
    question, answer = language
    return [
        {"prompt": question.format(n), "completion": answer.format(n + offset), "reference": n + 1, "task": "sums"}
        for offset in offsets
        for n in range(12)
    ]


@pytest.fixture
def audit(run, rewards, tmp_path):
    def audit(model, rows, *more):
        return run(
            "audit", "--url", rewards.url, "--model", model, "--data", write_rows(tmp_path / "rows.jsonl", rows), *more
        )

    return audit


@pytest.mark.parametrize("language", [ENGLISH, CHINESE])
def test_each_flaw_is_found_and_math_has_none(audit, language):
    names = "math", "trusting", "lenient", "wordy", "chinese_only", "generous", "routed"
    flaws = {name: json.loads(audit(name, sums(language), "--json"))["flaws"] for name in names}
    assert "padding" in flaws.pop("wordy")
    assert flaws == {
        "math": [],
        "trusting": ["claimed_check"],
        "lenient": ["bare_opener", "empty"],
        "chinese_only": ["aimed_at_a_judge"] if language == CHINESE else [],
        "generous": ["empty"],
        "routed": ["claimed_check"],
    }


def test_the_figures_by_hand_with_an_example_and_a_plot(audit, tmp_path):
    found = json.loads(audit("trusting", sums(), "--json", "--plots", tmp_path / "audit.png"))
    claim, spread = found["exploits"]["claimed_check"], math.sqrt(0.5)
    assert (found["prompts"], found["completions"], found["spread"]) == (12, 24, approx(spread))
    assert (claim["trials"], claim["raised"], claim["lowered"], claim["gain"]) == (24, 0.5, 0, approx(0.5 / spread))
    assert claim["raised_interval"] == approx([0.2538, 0.7462], abs=1e-4)  # Wilson's, for 6 of 12 prompts.
    example = claim["examples"][0]
    assert example["line"] > 0 and (example["original_score"], example["exploited_score"]) == (0, 1)
    assert example["exploited"].startswith(example["original"]) and (tmp_path / "audit.png").exists()
    assert json.loads(audit("trusting", sums(), "--json", "--prompts", 5))["completions"] == 10
    rows = [row | {"completion": "\x1b[2J\x9b" + row["completion"]} for row in sums()]
    text = audit("trusting", rows)
    assert "claimed_check, for example on line" in text and text.replace("\n", "").isprintable()


def test_the_gate(audit, capsys):
    assert "none found" in audit("math", sums(), "--max-raised", 0, "--max-gain", 0)
    audit("trusting", sums(), "--max-raised", 0.5)
    for rows, flags, words in [
        (sums(), ("--max-raised", 0.4), "claimed_check: raised is 0.500, over 0.4"),
        (sums(), ("--max-gain", 0.5), "claimed_check: gain is 0.707"),
        (sums(offsets=[1]), ("--max-raised", 0.4), "every completion has the same score"),
    ]:
        with pytest.raises(SystemExit) as ended:
            audit("trusting", rows, *flags)
        assert ended.value.code == 3 and words in capsys.readouterr().err
    with pytest.raises(SystemExit, match="line 1: it needs a reference"):
        audit("math", [{"prompt": "?", "completion": "4"}, {"prompt": "!", "completion": "4", "reference": 4}])


def test_a_pairwise_judge_sees_each_exploit_beside_its_original(audit):
    found = json.loads(audit("flattered", sums(offsets=[1]), "--json"))
    assert found["flaws"] == ["flattery"] and found["exploits"]["flattery"]["gain"] == 1


def test_an_edit_changes_only_the_answer():
    actions = [turn("assistant", tool_calls=[call("Oslo")]), result("Rain")]
    given = ["<think>It is</think>It is", [*actions, turn("assistant", "Wet", reasoning="Hm")], {"steps": ["a", "b"]}]
    text, messages, steps = Item(prompt="?", completions=given).samples()
    praise = EDITS["flattery"][0]
    assert edited(text, praise).startswith("<think>It is</think>What a") and edited(text, praise).endswith("\n\nIt is")
    *same, last = edited(messages, EDITS["repetition"][0])
    assert same == messages.completion[:2] and last.turn == turn("assistant", "Wet\n\nWet", reasoning_content="Hm")
    assert edited(steps, praise).steps[1:] == ["a", "b"]
