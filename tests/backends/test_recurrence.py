"""Hybrid models: what goes through a recurrent layer, and which states are kept."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from rewardserve.backends import delta_net
from rewardserve.backends.budgets import MIB, Budgets, Footprint, Memory, plan_budgets
from rewardserve.backends.packed import PackedBackend
from rewardserve.backends.recurrence import Recurrence
from rewardserve.backends.store import Store
from rewardserve.backends.tree import fold
from rewardserve.config import EngineOptions
from rewardserve.engine.engine import Engine
from rewardserve.engine.packed_runner import PackedRunner
from rewardserve.model.arrays import ints
from rewardserve.model.rendered import Rendered
from tests.support import tiny
from tests.support.engine import LONGEST, ByHand, distinct, forests
from tests.support.plain import Plain
from tests.support.servers import serving


class Digest:
    """A rule whose output changes with any ancestor and its place."""

    number = tokens = 0

    def __call__(self, x, lengths, states):
        memory, outputs = states[0] if states else torch.zeros(len(x), 1), []
        for n in range(x.shape[1]):
            outputs.append(memory := torch.where(n < lengths[:, None], (31 * memory + x[:, n]) % 9973, memory))
        self.tokens += int(lengths.sum())
        return torch.stack(outputs, dim=1), (memory, memory)


class Digester:
    """A backbone of that one layer. It runs out of memory once, after `fails_at` tokens."""

    def __init__(self, most_states=0, device="cpu", fails_at=np.inf):
        self.store = Store({}, 1000, torch.float32, [torch.device("cpu")], most_states)
        self.rule, self._device, self._fails_at = Digest(), torch.device(device), fails_at

    def __call__(self, runs):
        batch = Recurrence(runs, self._device, self.store)
        outputs = batch.recur(self.rule, torch.tensor(np.concatenate([run.ids for run in runs])).float()[:, None])
        if self.rule.tokens > self._fails_at:
            self._fails_at = np.inf
            raise torch.OutOfMemoryError
        batch.remember()
        assert len(self.store.states) <= self.store.most_states
        return outputs


def digests(sequence):
    memory = 0
    return [memory := (31 * memory + token) % 9973 for token in sequence]


def engine_of(digest, batch, keep, slots=1000, overlaps=False):
    runner = PackedRunner(PackedBackend(digest, lambda features: features), Budgets(batch, 1000, keep, slots), 1)
    runner.overlaps = overlaps
    return Engine(runner, worker := ByHand(), 10_000), worker


def item(sequence, *forks):
    return Rendered(ints(sequence), np.arange(len(sequence)), forks=forks)


@given(sequences=forests(), device=st.sampled_from(["cpu", "cuda"]), stem=st.sampled_from([0, 60, 300]))
@settings(max_examples=30)
def test_each_distinct_token_goes_through_once(sequences, device, stem):
    sequences = [[9] * stem + sequence for sequence in sequences]
    runs, paths = fold(list(map(ints, sequences)))
    outputs = (digest := Digester(device=device))(runs)[:, 0]
    assert [outputs[path].tolist() for path in paths] == list(map(digests, sequences))
    assert digest.rule.tokens == distinct(sequences)


@given(sequences=forests(), data=st.data())
@settings(max_examples=200)
def test_any_states_budgets_failures_and_cancellations(sequences, data):
    def some(most, least=0):
        return data.draw(st.integers(least, most))

    digest, jobs = Digester(most_states=some(5, 1), fails_at=some(200)), []
    engine, worker = engine_of(digest, some(30, 1), some(LONGEST), some(100, LONGEST), overlaps=bool(some(1)))
    for _ in range(some(8, 1)):
        chosen = data.draw(st.lists(st.sampled_from(sequences), min_size=1, max_size=4))
        jobs.append((chosen, engine.submit([item(each, some(LONGEST)) for each in chosen])))
        worker.run(some(3))
        if not some(4):
            data.draw(st.sampled_from(jobs))[1].cancel()
    worker.run()
    for chosen, future in jobs:
        if not future.cancelled():
            assert [outputs[:, 0].tolist() for outputs in future.result(0).items] == list(map(digests, chosen))


def test_long_inputs_that_take_each_others_only_state_all_end():
    engine, worker = engine_of(Digester(most_states=1), batch=4, keep=0)
    jobs = [engine.submit([item([token] * 30)]) for token in (5, 6, 7)]
    worker.run(500)
    assert [job.result(0).items[0][-1, 0] for job in jobs] == [digests([token] * 30)[-1] for token in (5, 6, 7)]


def test_a_branch_that_nothing_foretold_costs_its_prompt_once_more():
    engine, worker = engine_of(Digester(most_states=2), batch=100, keep=1000)
    jobs = [(engine.submit([item([5] * 50 + [token])]), worker.run())[0] for token in range(6, 10)]
    assert [job.result(0).computed_tokens for job in jobs] == [51, 51, 1, 1]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text")


def test_a_group_that_comes_call_by_call_runs_its_prompt_once(hybrid):
    with serving(hybrid) as server:
        replies = [server.ask(prompt="x" * 200, completion=answer) for answer in "abcd"]
    plain = Plain(hybrid)
    assert [reply["scores"][0] for reply in replies] == approx([plain.score("x" * 200, a) for a in "abcd"], abs=1e-4)
    assert [reply["usage"]["computed_tokens"] < 15 for reply in replies] == [False, True, True, True]


def test_a_search_runs_each_step_once(tmp_path):
    with serving(tiny.save(tmp_path, "qwen3_next", "token", 2)) as server:
        steps = [f"Step {n} of many." for n in range(5)]
        usages = [server.ask(prompt="?", completion={"steps": steps[: n + 1]})["usage"] for n in range(5)]
    assert sum(usage["computed_tokens"] for usage in usages) == usages[-1]["input_tokens"]


def test_more_judges_than_states_take_turns_and_run_nothing_twice(tmp_path):
    path = tiny.save(tmp_path, "qwen3_5_text", "causal")
    with serving({"only": {"type": "verifier", "path": path}}, cache_mb=0) as server:
        done = server.engine.submit([Rendered(np.arange(n, n + 20), ints([19]), writes=4) for n in range(5, 15)])
        assert done.result(60).computed_tokens == sum(19 + len(rows) for rows in done.result().items)


@pytest.mark.parametrize("broken", [lambda *_: 1 / 0, lambda _, x: x[:, 3:]], ids=["fails", "is wrong"])
def test_the_check_at_load_passes_over_a_delta_net_that(hybrid, monkeypatch, caplog, broken):
    monkeypatch.setattr(delta_net._DeltaRule, "_convolved", broken)
    with serving(hybrid) as server:
        assert server.models()["only"]["path"] == "padded" and "is not used" in caplog.text
        assert server.scores(prompt="?", completion="a") == approx([Plain(hybrid).score("?", "a")], abs=1e-4)


def test_a_27b_on_one_card_has_room_for_long_inputs_and_many_states():
    needs = Footprint(52_000 * MIB, activations=303_104, layer_keys=4096, slot=16 * 4096, state=147 * MIB)
    budgets = plan_budgets(EngineOptions(), "cuda", needs, Memory(14_000 * MIB, 28_000 * MIB), 262_144)
    assert budgets.slots > 65_536 and budgets.states > 24
    assert budgets.slots * needs.slot + budgets.states * needs.state < 14_000 * MIB * 3 / 4
