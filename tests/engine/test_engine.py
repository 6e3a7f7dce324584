"""Properties of batching and the prefix cache: no tree, order or budget changes a number."""

from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rewardserve.backends.blocks import Tiling, plan_groups
from rewardserve.backends.budgets import MIB, Budgets, Footprint, Memory, plan_budgets
from rewardserve.backends.tree import fold
from rewardserve.config import EngineOptions
from rewardserve.engine.cache import PrefixCache
from rewardserve.engine.engine import Engine
from rewardserve.engine.packed_runner import PackedRunner
from rewardserve.errors import SetupError
from rewardserve.model.arrays import ints
from tests.support import tiny
from tests.support.engine import LONGEST, ByHand, distinct, forests, item
from tests.support.plain import Plain
from tests.support.servers import serving


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    @cache
    def load(architecture):
        path = tiny.save(tmp_path_factory.mktemp(architecture), architecture)
        with serving(path) as server:
            return server.engine.runner, Plain(path).model

    def make(architecture="llama", batch=16, keep=1000, slots=1000, context=1000, overlaps=False):
        loaded, model = load(architecture)
        runner = PackedRunner(loaded.backend, Budgets(batch, context, keep, slots), width=1)
        runner.overlaps = overlaps
        worker = ByHand()

        @torch.no_grad()
        def reference(sequence):
            return model.score(model.base_model(torch.tensor([sequence])).last_hidden_state[0]).numpy()

        return Engine(runner, worker, 10_000), worker, reference

    return make


@pytest.mark.parametrize("architecture", tiny.PACKED)
@given(sequences=forests(), data=st.data())
@settings(max_examples=20)
def test_any_trees_orders_budgets_and_cancellations(engines, architecture, sequences, data):
    engine, worker, reference = engines(
        architecture,
        batch=data.draw(st.integers(1, 60)),
        keep=data.draw(st.integers(0, LONGEST)),
        slots=data.draw(st.integers(LONGEST, 100)),
        context=data.draw(st.integers(1, 200)),
        overlaps=data.draw(st.booleans()),
    )
    jobs = []
    for _ in range(data.draw(st.integers(1, 6))):
        chosen = data.draw(st.lists(st.sampled_from(sequences), min_size=1, max_size=8))
        items = [item(each, sorted(data.draw(st.sets(st.integers(0, len(each) - 1), min_size=1)))) for each in chosen]
        jobs.append((items, engine.submit(items)))
        worker.run(data.draw(st.integers(0, 3)))
        if data.draw(st.integers(0, 3)) == 3:
            data.draw(st.sampled_from(jobs))[1].cancel()
    worker.run()
    for items, future in jobs:
        for each, outputs in [] if future.cancelled() else zip(items, future.result(0).items, strict=True):
            np.testing.assert_allclose(outputs, reference(each.ids.tolist())[each.positions], rtol=0, atol=1e-4)
    assert not worker.steps and engine.queued_tokens == 0
    assert engine.runner.cache.used <= engine.runner.cache.keep


@given(sequences=forests(), batch=st.integers(1, 60))
def test_each_distinct_token_runs_once_and_a_repeat_runs_nothing(engines, sequences, batch):
    engine, worker, _ = engines(batch=batch)
    sizes = []
    engine.on_batch = lambda tokens, _: sizes.append(tokens)
    calls = [engine.submit([item(sequence)]) for sequence in sequences]
    worker.run()
    repeat = engine.submit([item(sequence) for sequence in sequences])
    worker.run()
    assert sum(call.result(0).computed_tokens for call in calls) == sum(sizes) == distinct(sequences)
    assert repeat.result(0).computed_tokens == 0 and max(sizes) <= batch


@given(forests())
def test_folding_keeps_every_sequence_in_its_distinct_tokens(sequences):
    runs, paths = fold([ints(sequence) for sequence in sequences])
    flat = np.concatenate([run.ids for run in runs])
    assert len(flat) == distinct(sequences) and [flat[path].tolist() for path in paths] == list(sequences)


def test_separate_calls_share_one_batch(engines):
    engine, worker, _ = engines()
    calls = [engine.submit([item([5, 6, 7, 10 + n])]) for n in range(8)]
    worker.run(1)
    assert [call.result(0).computed_tokens for call in calls] == [4] + [1] * 7


@pytest.mark.parametrize("huge", [[[10 + n] * 8 for n in range(100)], [[5] * 400]], ids=["many items", "one long"])
def test_a_huge_request_does_not_starve_a_small_one(engines, huge):
    engine, worker, _ = engines()
    first = engine.submit([item(sequence) for sequence in huge])
    worker.run(3)
    small = engine.submit([item([6, 7])])
    worker.run(2)
    assert small.done() and not first.done()


def test_the_least_recently_used_go_first_and_claims_never():
    prefixes = PrefixCache(capacity=10, keep=8)

    def use(*sequence):
        claim = prefixes.claim(ints(sequence))
        hits = int(prefixes.ready[claim.slots].sum())
        prefixes.ready[claim.slots] = True
        claim.release()
        return hits

    assert [use(1, 1, 2, 2), use(1, 1, 3, 3), use(4, 4), use(1, 1, 2, 2), use(5, 5)] == [0, 2, 0, 4, 0]
    assert [use(4, 4), use(1, 1, 2, 2), use(1, 1, 3, 3)] == [2, 4, 2]
    held = prefixes.claim(ints([7] * 10))
    assert sorted(held.slots) == list(range(10)) and prefixes.claim(ints([8])) is None


@given(spare=st.integers(64, 80_000), longest=st.integers(1, 200_000), device=st.sampled_from(["cpu", "cuda"]))
def test_budgets_stay_within_the_memory_cap(spare, longest, device):
    needs = Footprint(weights=1200 * MIB, activations=57_344, layer_keys=4096, slot=28 * 4096)
    budgets = plan_budgets(EngineOptions(), device, needs, Memory(spare * MIB, 80_000 * MIB), longest)
    keys = budgets.slots * needs.slot + budgets.context_tokens * needs.layer_keys
    assert keys + budgets.batch_tokens * needs.activations <= spare * MIB
    assert 0 < budgets.cache_tokens <= budgets.slots
    with pytest.raises(SetupError, match="cache_mb"):
        plan_budgets(EngineOptions(cache_mb=spare), device, needs, Memory(spare * MIB, 80_000 * MIB), longest)


@pytest.mark.parametrize("cap", [None, 78_000])
@pytest.mark.parametrize(("weights", "layers"), [(1200, 28), (15_000, 32)], ids=["0.6B", "8B"])
def test_the_default_cache_on_a_card_of_80_gb_is_large_and_leaves_room_for_a_swap(cap, weights, layers):
    needs, free = Footprint(weights * MIB, activations=245_760, layer_keys=4096, slot=layers * 4096), 80_000 - weights
    memory = Memory((cap - weights if cap else free // 2) * MIB, free * MIB)
    budgets = plan_budgets(EngineOptions(), "cuda", needs, memory, 16_384)
    one_version = needs.weights + budgets.slots * layers * 4096 + budgets.batch_tokens * needs.activations
    assert budgets.cache_tokens > 100_000 and 2 * one_version < 80_000 * MIB


@given(
    sequences=forests(),
    cached=st.integers(0, 3),
    window=st.none() | st.integers(1, 30),
    tiling=st.builds(Tiling, st.integers(1, 40), st.integers(0, 2000)),
)
@settings(max_examples=300)
def test_in_any_tiling_a_token_sees_exactly_its_ancestors_within_the_window(sequences, cached, window, tiling):
    runs, _ = fold([ints(sequence) for sequence in sequences])
    runs = runs[cached:] or runs
    seen = []
    for slots, blocks in plan_groups(runs, window, tiling):
        for rows, columns, hidden in blocks:
            assert rows == slice(len(seen), len(seen) + len(hidden)) and len(hidden) <= tiling.rows
            hidden = np.pad(hidden, [(0, 0), (len(slots[columns]) - hidden.shape[1], 0)])
            seen += [slots[columns][~row].tolist() for row in hidden]
    ancestors = [run.slots[: end + 1].tolist() for run in runs for end in range(run.start, len(run.slots))]
    assert seen == [path[-window:] if window else path for path in ancestors]
