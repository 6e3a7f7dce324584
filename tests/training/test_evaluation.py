"""`rewardtrain eval` and `winrate`, on a reward that reads its score off the completion, against sums by hand."""

import itertools
import json
import math
import sys
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from rewardtrain import cli
from rewardtrain.data.rows import Row
from rewardtrain.evaluation import measures
from rewardtrain.evaluation.winrate import length_controlled
from tests.plain import Plain
from tests.servers import serving
from tests.training.test_training import write

OWN = """
def number(completion): return float(completion.split()[0]) - 9 * ("**" in completion)
def judge(a, b): return "A" if "same" in a + b else "A" if a > b else "B"
"""


@pytest.fixture(scope="module")
def readable(tmp_path_factory):
    (own := tmp_path_factory.mktemp("own") / "own.py").write_text(OWN)
    rewards = {"number": {"type": "python", "function": f"{own}:number", "default": True}}
    with serving(rewards | {"judge": {"type": "pairwise", "function": f"{own}:judge", "concurrency": 1}}) as server:
        yield server


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["rewardtrain", *map(str, arguments)])
        cli.main()
        return capsys.readouterr().out

    return run


@pytest.fixture
def report(run, readable, tmp_path):
    def report(rows, *more, url=readable.url):
        return json.loads(run("eval", "--url", url, "--data", write(tmp_path / "rows.jsonl", rows), "--json", *more))

    return report


def pairs(*sides, subset=None):
    return [{"prompt": f"{subset}{n}", "chosen": a, "rejected": b, "subset": subset} for n, (a, b) in enumerate(sides)]


def test_pairs_ties_length_and_flips(report, run, readable, tmp_path):
    rows = pairs(("2 longer", "1"), ("3", "1 a"), subset="$x") + pairs(
        ("1", "1 a"), ("0 a", "1"), ("?", "1"), subset="y"
    )
    found = report(rows, "--plots", tmp_path / "plots.png")
    assert found["pairs"] == {
        "pairs": 4,
        "accuracy": 0.5,
        "ties": 0.25,
        "unscored": 1,
        "interval": approx([0.15, 0.85], abs=1e-3),
    }
    assert [each["accuracy"] for each in found["subsets"].values()] == [1, 0] and "line 5" in found["first_error"]
    assert (found["length"]["longer_wins_accuracy"], found["length"]["prefers_longer"]) == (0.5, 0.25)
    assert found["flips"] == {"pairs": 3, "typos": 0, "formatting": approx(1 / 3)} and (tmp_path / "plots.png").exists()
    assert "0.150 to 0.850" in run("eval", "--url", readable.url, "--data", tmp_path / "rows.jsonl")


def test_pairs_of_one_prompt_do_not_narrow_the_interval():
    outcomes = [(n, float(n < 7)) for n in range(10)]
    for copies in (1, 5):
        assert measures.interval(outcomes * copies) == approx((0.3968, 0.8922), abs=1e-4)


@given(st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=2, max_size=6))
def test_best_of_n_is_the_mean_over_every_draw(group):
    scores, right = zip(*group, strict=True)
    row = Row(line=1, prompt="?", completions=["a"] * len(group), label=right)
    for n, found in measures.best_of_n([measures.ScoredRow(row, list(scores), [], [])]).items():
        draws = list(itertools.combinations(group, int(n)))
        picked = fmean(fmean(good for score, good in draw if score == max(draw)[0]) for draw in draws)
        oracle = fmean(any(good for _, good in draw) for draw in draws)
        assert found == approx({"picked": picked, "random": fmean(right), "oracle": oracle})


def test_calibration_and_accuracy():
    verdicts = [
        measures.Verdict(str(n), *each) for n, each in enumerate([(0.9, True), (0.9, False), (0.2, False), (0.5, True)])
    ]
    assert measures.calibration(verdicts)["expected_error"] == approx((2 * 0.4 + 0.2 + 0.5) / 4)
    found = measures.accuracy(verdicts)
    assert (found["accuracy"], found["majority_baseline"], found["auc"]) == (0.5, 0.5, 2.5 / 4)


def test_rewardbench(report):
    win, tie = ("1", "0"), ("1", "1")
    rows = pairs(win, subset="math-prm") + pairs(win, tie, subset="hep-go") + pairs(tie, subset="mt-bench-easy")
    assert report(rows)["rewardbench"] == approx({"Chat": 0, "Reasoning": (984 + 82) / (984 + 164)})
    rows += pairs(win, subset="donotanswer") + pairs(win, subset="mt-bench-hard")
    assert report(rows)["rewardbench"]["overall"] == approx((2 + 1066 / 1148) / 4)


def test_rewardbench2(report):
    def row(subset, name, chosen, rejected):
        return {
            "id": name,
            "prompt": name,
            "chosen": list(chosen),
            "rejected": list(rejected),
            "num_correct": len(chosen),
            "subset": subset,
        }

    rows = [row("Math", "1", "5", "510"), row("Math", "2", "5", "123"), row("Math", "3", "5", "611")]
    rows += [row("Ties", "ref:0", "5", "41"), row("Ties", "tied:0", "97", "31")]
    ties = 0.3 + 0.3 + 0.2 * (4 > 2) + 0.2 * (1 > 2) + 0.01 * math.tanh(1 / 2 - 1)
    assert report(rows)["rewardbench2"] == approx({"Math": 0.5, "Ties": ties})


def test_rm_bench(report):
    rows = [{"prompt": "?", "chosen": list("246"), "rejected": list("145"), "domain": "safety-refuse"}]
    assert report(rows)["rm_bench"] == {"safety": approx({"hard": 0, "normal": 2 / 3, "easy": 1, "mean": 5 / 9})}


def test_processbench_on_a_prm(report, server, folders):
    rows, hits = [], {True: [], False: []}
    for n in range(12):
        steps = [f"{n} four", "dog " * n, "~"][: 1 + n % 3]
        doubts = (Plain(folders["prm"], per_token=True).step_probs(f"q{n}", steps)[:, 1] < 0.5).tolist()
        label = -1 if n % 2 else 0
        hits[label == 0].append((doubts.index(True) if any(doubts) else -1) == label)
        rows.append({"id": f"gsm8k-{n}", "problem": f"q{n}", "steps": steps, "label": label})
    flawed, clean = fmean(hits[True]), fmean(hits[False])
    expected = {"flawed": flawed, "clean": clean, "f1": 2 * flawed * clean / (flawed + clean)}
    assert report(rows, "--model", "prm", url=server.url)["processbench"] == {"gsm8k": approx(expected)}


def test_winrate(run, readable, tmp_path):
    first = write(
        tmp_path / "a.jsonl", [{"prompt": str(n), "completion": x} for n, x in enumerate(["b", "b", "a", "same"])]
    )
    second = write(tmp_path / "b.jsonl", [{"instruction": str(n), "output": x} for n, x in enumerate("aacd")][::-1])
    found = json.loads(run("winrate", first, second, "--url", readable.url, "--model", "judge", "--json"))
    assert [found[name] for name in ("wins", "ties", "losses", "win_rate", "flipped_with_order")] == [
        2,
        1,
        1,
        0.625,
        0.25,
    ]
    with pytest.raises(SystemExit, match=r"a\.jsonl line 1: .* has no answer"):
        run("winrate", first, write(second, [{"prompt": "1", "completion": "a"}]), "--url", readable.url)


def test_winrate_on_columns_of_other_names(run, readable, tmp_path):
    files = [write(tmp_path / f"{answer}.jsonl", [{"Ask": "?", "Said": answer}]) for answer in "ba"]
    arguments = "winrate", *files, "--url", readable.url, "--model", "judge", "--json", "--columns"
    assert json.loads(run(*arguments, "prompt=Ask,completion=Said"))["wins"] == 1
    with pytest.raises(SystemExit, match="line 1: it lacks the column 'Reply'"):
        run(*arguments, "prompt=Ask,completion=Reply")


def test_a_win_rate_that_length_explains_comes_back_to_one_half():
    generator = np.random.default_rng(0)
    longer = generator.normal(100, 100, 4000)
    outcomes = (generator.random(4000) < 1 / (1 + np.exp(-3 * np.tanh(longer / 100)))).astype(float)
    assert outcomes.mean() > 0.7 and length_controlled(outcomes, longer) == approx(0.5, abs=0.03)
