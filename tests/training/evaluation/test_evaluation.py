"""`rewardtrain eval` and `winrate`, on a reward that reads its score off the completion, against sums by hand."""

import itertools
import json
import math
import random
from statistics import fmean, stdev

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from rewardtrain.data.rows import Row
from rewardtrain.evaluation import intervals, measures, paired, selection
from rewardtrain.evaluation.perturb import PERTURBATIONS
from rewardtrain.evaluation.winrate import length_controlled, read_matches
from tests.support.files import write_rows
from tests.support.plain import Plain
from tests.support.servers import serving
from tests.support.training import ROWS, train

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
def report(run, readable, tmp_path):
    def report(rows, *more, url=readable.url):
        return json.loads(
            run("eval", "--url", url, "--data", write_rows(tmp_path / "rows.jsonl", rows), "--json", *more)
        )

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
    assert found["flips"] == {
        "pairs": 3,
        "typos": 0,
        "pairs_with_typos": 1,
        "formatting": 1,
        "pairs_with_formatting": 1,
    }
    assert (tmp_path / "plots.png").exists()
    assert "0.150 to 0.850" in run("eval", "--url", readable.url, "--data", tmp_path / "rows.jsonl")


def test_pairs_of_one_prompt_do_not_narrow_the_interval():
    outcomes = [(n, float(n < 7)) for n in range(10)]
    for copies in (1, 5):
        assert intervals.interval(outcomes * copies) == approx((0.3968, 0.8922), abs=1e-4)


@given(st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=2, max_size=6))
def test_best_of_n_is_the_mean_over_every_draw(group):
    scores, right = zip(*group, strict=True)
    row = Row(line=1, prompt="?", completions=["a"] * len(group), label=right)
    for n, found in selection.best_of_n([measures.ScoredRow(row, list(scores), [], [])]).items():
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
    first = write_rows(
        tmp_path / "a.jsonl", [{"prompt": str(n), "completion": x} for n, x in enumerate(["b", "b", "a", "same"])]
    )
    second = write_rows(
        tmp_path / "b.jsonl", [{"instruction": str(n), "output": x} for n, x in enumerate("aacd")][::-1]
    )
    found = json.loads(run("winrate", first, second, "--url", readable.url, "--model", "judge", "--json"))
    assert [found[name] for name in ("wins", "ties", "losses", "win_rate", "flipped_with_order")] == [
        2,
        1,
        1,
        0.625,
        0.25,
    ]
    with pytest.raises(SystemExit, match=r"a\.jsonl line 1: .* has no answer"):
        run("winrate", first, write_rows(second, [{"prompt": "1", "completion": "a"}]), "--url", readable.url)


def test_winrate_on_columns_of_other_names(run, readable, tmp_path):
    files = [write_rows(tmp_path / f"{answer}.jsonl", [{"Ask": "?", "Said": answer}]) for answer in "ba"]
    arguments = "winrate", *files, "--url", readable.url, "--model", "judge", "--json", "--columns"
    assert json.loads(run(*arguments, "prompt=Ask,completion=Said"))["wins"] == 1
    with pytest.raises(SystemExit, match="line 1: it lacks the column 'Reply'"):
        run(*arguments, "prompt=Ask,completion=Reply")


def test_a_win_rate_that_length_explains_comes_back_to_one_half():
    generator = np.random.default_rng(0)
    longer = generator.normal(100, 100, 4000)
    outcomes = (generator.random(4000) < 1 / (1 + np.exp(-3 * np.tanh(longer / 100)))).astype(float)
    assert outcomes.mean() > 0.7 and length_controlled(outcomes, longer) == approx(0.5, abs=0.03)


def test_rows_with_one_answer_are_compared_and_equal_ratings_are_counted(report):
    rated = [
        row | {"chosen_rating": 3, "rejected_rating": n}
        for row, n in zip(pairs(*["10"] * 4), [3, 3, 3, 1], strict=True)
    ]
    found = report(rated)
    assert (found["rows"], found["pairs_rated_equal"], found["rows_in_no_pair"], found["pairs"]["pairs"]) == (
        4,
        3,
        3,
        1,
    )
    with pytest.raises(SystemExit, match="but for 3 pairs that are rated equal"):
        report(rated[:3])
    graded = [("q", "2", True), ("r", "1", True), ("q", "1", False), ("q", "3", False), ("q", "?", False)]
    found = report([{"prompt": prompt, "completion": said, "label": label} for prompt, said, label in graded])
    assert (found["rows"], found["rows_in_no_pair"], found["pairs"]["accuracy"]) == (5, 1, 0.5)
    assert found["first_error"].startswith("line 5")


def test_judgebench_by_its_categories(report):
    sources = [("mmlu-pro-law", "A>B"), ("mmlu-pro-math", "B>A"), ("livecodebench", "A>B")]
    rows = [{"question": x, "source": x, "response_A": "2", "response_B": "1", "label": label} for x, label in sources]
    assert {name: each["accuracy"] for name, each in report(rows)["subsets"].items()} == {
        "livecodebench": 1,
        "mmlu-pro": 0.5,
    }


@pytest.mark.parametrize("text", ["你好。我很好", "Привет всем", "नमस्ते दुनिया", "안녕 친구", "مرحبا بكم", "Hello there"])
def test_any_script_gets_typos(text):
    changed = {name: perturb(text, random.Random(0)) for name, perturb in PERTURBATIONS.items()}
    assert changed["typos"] != text and sorted(changed["typos"]) == sorted(text)
    assert "**" in changed["formatting"] and changed["formatting"].replace("**", "").replace("\n", "") == text


def test_several_models_are_each_reported_and_compared(report, run, server, tmp_path, capsys):
    rows = pairs(*[(f"{n} four", "dog " * n) for n in range(12)])
    alone = [report(rows, "--model", name, url=server.url) for name in ("bt", "orm")]
    both = report(rows, "--model", "bt", "--model", "orm", "--plots", tmp_path / "both.png", url=server.url)
    against = both[1].pop("against_the_first")
    assert [each["pairs"] for each in both] == [each["pairs"] for each in alone] and both[1]["model"] == "orm"
    assert against["lead"] == approx(alone[1]["pairs"]["accuracy"] - alone[0]["pairs"]["accuracy"])
    for flag, command in (("--data", ["eval"]), ("--model", ["winrate", "a", "b"])):
        with pytest.raises(SystemExit):
            run(*command, flag, "a", flag, "b")
        assert f"give {flag} only once" in capsys.readouterr().err


def test_the_interval_of_a_lead_by_hand():
    def scored(wins):
        rows = (Row(line=n, prompt=str(n), completions=["a", "b"], pairs=[(0, 1)]) for n in range(4))
        return [measures.ScoredRow(row, [win, 0.5], [], []) for row, win in zip(rows, wins, strict=True)]

    found, reach = paired.lead(scored([1, 1, 1, 0]), scored([0, 0, 1, 0]), False), 1.96 * stdev([1, 1, 0, 0]) / 2
    assert (found["lead"], found["interval"]) == (0.5, approx((0.5 - reach, 0.5 + reach), abs=1e-3))


@given(st.lists(st.lists(st.integers(-1, 1), min_size=1, max_size=4), min_size=1, max_size=7))
def test_the_p_value_counts_every_way_to_swap_prompts(leads):
    totals = [sum(own) for own in leads]
    swaps = list(itertools.product((1, -1), repeat=len(totals)))
    expected = fmean(abs(np.dot(signs, totals)) >= abs(sum(totals)) for signs in swaps)
    assert intervals.p_value((n, lead) for n, own in enumerate(leads) for lead in own) == approx(expected)


def test_many_prompts_get_nearly_the_exact_p_value():
    wins, losses = 5700, 5500
    exact = 2 * sum(math.comb(wins + losses, n) for n in range(losses - 400, losses + 1)) / 2 ** (wins + losses)
    assert intervals.p_value(enumerate([1] * wins + [-1] * losses)) == approx(exact, rel=0.03)


def test_the_rows_on_which_two_rewards_differ(report, run, readable, tmp_path):
    rows = pairs(("10", "9"), ("2", "1"), ("-1", "-2"), ("9", "10"), ("30", "4"), ("5", "40"), ("6", "50"))
    both = "--model", "number", "--model", "judge"
    against = report(rows, *both)[1]["against_the_first"]
    assert (against["better_on_lines"], against["worse_on_lines"]) == ([4, 6, 7], [1, 3, 5])
    assert (against["lead"], against["p_value"]) == (0, 1)
    assert "4, 6, 7" in run("eval", "--url", readable.url, "--data", tmp_path / "rows.jsonl", *both)


def test_process_models_are_compared_on_steps(report, server):
    rows = [{"problem": f"q{n}", "steps": [f"{n} four", "dog " * n], "label": n % 3 - 1} for n in range(12)]
    first, second = report(rows, "--model", "prm", "--model", "prm3", url=server.url)
    against = second["against_the_first"]
    assert against["steps"] == 20 and against["lead"] == approx(
        second["steps"]["accuracy"] - first["steps"]["accuracy"]
    )


def test_votes_stand_beside_best_of_n(report):
    said = ["0.9 so the answer is 7", "0.5 so the answer is 1/2", "0.6 so the answer is 0.5", "0.1 so the answer is 7"]
    rows = [{"prompt": "?", "completions": said, "correct": [False, True, True, False]}]
    by_n = report(rows, "--perturbed-pairs", 0)["best_of_n"]
    # 0.5 + 0.6 beats 0.9 + 0.1, and the majority is split.
    assert by_n["4"] == approx({"picked": 0, "weighted_vote": 1, "majority": 0.5, "random": 0.5, "oracle": 1})
    assert (by_n["2"]["weighted_vote"], by_n["2"]["majority"]) == approx((3 / 6, 3 / 6))
    prose = [{"prompt": "?", "completions": ["1 a", "2 b"], "ratings": [1, 2]}]
    assert "majority" not in report(prose)["best_of_n"]["2"]


def test_prompts_that_a_model_has_seen_are_not_taken_for_held_out(report, tmp_path, folders):
    options = {"epochs": 1, "freeze_backbone": True}
    paths = {"all": train(tmp_path, "bt", folders["base"], output=tmp_path / "all", **options)}
    paths["most"] = train(tmp_path, "bt", folders["base"], validation=0.3, **options)
    paths["more"] = train(tmp_path, "bt", paths["all"], validation=0.3, output=tmp_path / "more", **options)
    with serving(paths) as server:
        assert 0 < report(ROWS["bt"], "--model", "most", "--held-out", 0.3, url=server.url)["rows"] < 16
        for name, share, words in (
            ("all", 0.3, "of 0, so"),
            ("most", 0.5, "use --held-out 0.3"),
            ("more", 0.3, "of 0, so"),
        ):
            with pytest.raises(SystemExit, match=f"model card of {name} .*{words}"):
                report(ROWS["bt"], "--model", name, "--held-out", share, url=server.url)


def test_outcomes_are_shown_only_while_the_scores_are_chances(report):
    scales = {"wide": {"clip": [-5, 5]}, "narrow": {"clip": [0, 0.4]}, "shifted": {"mean": 0.5}}
    rows = [{"prompt": "?", "reference": "a", "completions": ["a", "b"], "correct": [True, False]}]
    with serving({name: {"type": "exact", "workers": 1, **scale} for name, scale in scales.items()}) as server:
        assert ["outcomes" in report(rows, "--model", name, url=server.url) for name in scales] == [True, False, False]


def test_two_files_may_save_a_prompt_a_little_differently(tmp_path):
    ours = [{"prompt": prompt, "completion": "ours"} for prompt in ("caf\xe9?", "a", " a", "b")]
    theirs = [{"prompt": prompt, "completion": prompt} for prompt in ("b\n", " a", "a", "cafe\u0301?")]
    files = write_rows(tmp_path / "ours.jsonl", ours), write_rows(tmp_path / "theirs.jsonl", theirs)
    assert [item.completion for _, item in read_matches(*files, {})] == ["cafe\u0301?", "a", " a", "b\n"]
