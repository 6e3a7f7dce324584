"""The metrics that show what a reward favours, against NumPy."""

import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from pytest import approx

from rewardserve.api.monitoring.buckets import Buckets, cumulative
from rewardserve.api.monitoring.correlation import RunningSums
from tests.support.servers import metric, serving


@pytest.fixture
def numbers(tmp_path):
    (own := tmp_path / "own.py").write_text("def number(completion): return float(completion.split()[0])")
    rewards = {
        "number": {"type": "python", "function": f"{own}:number", "workers": 1},
        "long": {"type": "length", "limit": 1},
        "total": {"type": "route", "by": "task", "routes": {"a": "number", "b": "long"}, "clip": [-5, 5]},
    }
    with serving(rewards) as server:
        yield server


def buckets_of(server, model):
    samples = (
        each for family in text_string_to_metric_families(server.get("/metrics").text) for each in family.samples
    )
    own = (each for each in samples if each.name == "rewardserve_score_bucket" and each.labels["model"] == model)
    return {float(each.labels["le"]): each.value for each in own}


@pytest.mark.parametrize(("mean", "spread"), [(0.3, 0.05), (-1000, 0.3), (0, 1e-5)])
def test_the_buckets_fit_any_scale(numbers, mean, spread):
    scores = [*np.random.default_rng(0).normal(mean, spread, 500).tolist(), mean + 1e6 * spread]
    numbers.scores(model="number", prompt="?", completions=list(map(str, scores)))
    buckets = buckets_of(numbers, "number")
    assert len(buckets) < 80 and np.diff(list(buckets.values())).max() < 0.12 * len(scores)
    assert buckets == {edge: sum(score <= edge for score in scores) for edge in buckets}
    assert metric(numbers, "score_sum", model="number") == approx(sum(scores))


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=20), st.integers(0, 99))
def test_counts_are_exact_however_scores_are_shared_among_processes(odd, seed):
    chance, processes, counts = random.Random(seed), [Buckets(), Buckets(), Buckets()], Counter()
    scores = [score for score in odd if 1e-300 < abs(score) < 1e30] + [chance.gauss(0, n) for n in range(1, 2 * seed)]
    for score in [*scores, 0]:
        counts[chance.choices(processes, [8, 1, 1])[0].edge_for(score)] += 1
    assert all(count == sum(score <= edge for score in [*scores, 0]) for edge, count in cumulative(counts))
    assert len(cumulative(counts)) <= 128 and cumulative({processes[0].edge_for(score): 1 for score in odd})


def test_correlation_within_prompts_and_among_all(numbers):
    """Hard prompts get long answers and low scores, and yet within each, the longer scores higher."""
    chance, rows = random.Random(0), []
    for prompt in range(8):
        for extra in (chance.randrange(40) for _ in range(6)):
            score = round(extra / 40 - 3 * prompt + chance.gauss(0, 0.2), 3)
            rows.append((prompt, score, str(score).ljust(20 + 100 * prompt + extra)))
    table = np.array([(score, len(text)) for _, score, text in rows])
    within = (table.reshape(8, 6, 2) - table.reshape(8, 6, 2).mean(axis=1, keepdims=True)).reshape(-1, 2)
    for prompt, _, text in chance.sample(rows, len(rows)):
        spelt = str(prompt) if chance.random() < 0.5 else [{"role": "user", "content": str(prompt)}]
        numbers.scores(model="number", prompt=spelt, completion=text)
    found = [metric(numbers, "length_correlation", model="number", among=among) for among in ("prompt", "all")]
    assert (
        found == approx([np.corrcoef(within.T)[0, 1], np.corrcoef(table.T)[0, 1]]) and found[0] > 0.5 > -0.5 > found[1]
    )
    assert metric(numbers, "score_spread", model="number", among="all") == approx(table[:, 0].std(ddof=1))
    assert metric(numbers, "completion_characters_sum", model="number") == table[:, 1].sum()


def test_old_scores_fade():
    running = RunningSums()
    for sign in (1, -1):
        running.add(None, [(sign * (n % 50), n % 50) for n in range(5000)])
        assert running.sums.correlation * sign > 0.8


def test_a_part_counts_its_own_rows_and_clipping_is_counted(numbers):
    said = [("a", "9"), ("b", "x" * 30), ("a", "5"), ("a", "-7.5"), ("b", "xx")]
    numbers.scores(model="total", items=[{"prompt": "?", "completion": x, "metadata": {"task": t}} for t, x in said])
    lengths = [metric(numbers, "completion_characters_sum", model=name) for name in ("number", "long", "total")]
    assert lengths == [6, 32, 38] and metric(numbers, "length_correlation", model="long", among="all") == approx(-1)
    assert [metric(numbers, "clipped_total", model=name) for name in ("total", "number")] == [3, 0]
    assert metric(numbers, "reward_info", kind="python", fingerprint=numbers.models()["number"]["fingerprint"]) == 1
