"""The fused layer's GPU kernels, inside the real server, against plain transformers."""

import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from torch import nn
from transformers import AutoModelForCausalLM

from rewardserve.backends import choice
from rewardserve.backends.attention import Layer
from rewardserve.backends.budgets import Budgets
from rewardserve.backends.cuda import attention, forward, kernels
from rewardserve.backends.cuda.heads import in_fixed_order
from rewardserve.backends.tree import fold
from rewardserve.engine.engine import Engine
from rewardserve.engine.packed_runner import PackedRunner
from rewardserve.model.arrays import ints
from rewardserve.model.next_token import NextToken
from rewardserve.model.rendered import Rendered
from tests.support import tiny
from tests.support.engine import ByHand, forests, item
from tests.support.kernels import ON_GPU, rerun, serving_kernels
from tests.support.paths import ROOT
from tests.support.plain import Plain
from tests.support.servers import metric
from tests.support.texts import COMPLETIONS, PROMPT

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about padding and overflows.
DEVICE = "cuda" if ON_GPU else "cpu"
ODD_SHAPES = {
    "three heads to a key": {"num_attention_heads": 6, "hidden_size": 36, "head_dim": 20, "mlp_bias": True},
    "three key heads": {"num_attention_heads": 3, "num_key_value_heads": 3, "hidden_size": 24, "attention_bias": True},
}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    def save(name):
        architecture, shape = ("llama", ODD_SHAPES[name]) if name in ODD_SHAPES else (name, {})
        return tiny.save(tmp_path_factory.mktemp("model"), architecture, bfloat16=True, **shape)

    return cache(save)


@pytest.mark.parametrize("name", sorted({*tiny.FUSED, *ODD_SHAPES} - {"gemma", "mistral", "olmo2"}))
def test_in_float32_over_http(paths, name):
    plain = Plain(paths(name))
    with serving_kernels(paths(name), dtype="float32") as server:
        shown = server.models()["only"]
        scores = server.scores(prompt=PROMPT * 2, completions=COMPLETIONS)
    assert (shown["attention"], shown["fused"]) == ("triton+graphs", True)
    assert scores == approx([plain.score(PROMPT * 2, each) for each in COMPLETIONS], abs=1e-4)


@pytest.fixture(scope="module")
def halves(paths):
    @cache
    def load(architecture):
        with serving_kernels(paths(architecture), dtype="float16", all_checks=True) as server:
            shown = server.models()["only"]
            assert (shown["attention"], shown["dtype"], shown["batch_invariant"]) == ("triton+graphs", "float16", True)
            return server.engine.runner.backend, Plain(paths(architecture)).model

    return load


@pytest.mark.parametrize("architecture", ["qwen3", "gemma2"])
@given(sequences=forests(), data=st.data())
@settings(max_examples=30 if ON_GPU else 4)
def test_any_tree_chunking_and_cache_gives_the_bits_of_one_input_alone(halves, architecture, sequences, data):
    backend, plain = halves(architecture)
    stem = list(range(10, 10 + data.draw(st.sampled_from([0, 50, 120]))))  # So that blocks of keys end in the tree.
    items = [item(stem + sequence) for sequence in sequences[:4]]

    def run(items, batch, keep):
        engine = Engine(PackedRunner(backend, Budgets(batch, 1000, keep, 1000), width=1), worker := ByHand(), 10_000)
        jobs = [engine.submit([each]) for each in items]
        worker.run()
        return [job.result(0).items[0] for job in jobs]

    together = run(items, batch=data.draw(st.integers(20, 128)), keep=data.draw(st.sampled_from([0, 1000])))
    for each, outputs in zip(items, together, strict=True):
        np.testing.assert_array_equal(outputs, run([each], batch=192, keep=0)[0])
        with torch.no_grad():
            exact = plain.score(plain.base_model(torch.tensor(each.ids)[None]).last_hidden_state[0])
        np.testing.assert_allclose(outputs, exact, rtol=0, atol=0.03)


@given(
    sequences=forests(),
    key_heads=st.integers(1, 3),
    sharing=st.sampled_from([1, 2, 3, 7, 16]),
    width=st.sampled_from([8, 16, 24]),
    window=st.none() | st.integers(1, 60),
    softcap=st.none() | st.just(1.5),
    stem=st.integers(0, 40),
    cached=st.integers(0, 2),
)
@settings(max_examples=40)
def test_attention_is_the_formula_for_any_heads_window_and_cap(
    sequences, key_heads, sharing, width, window, softcap, stem, cached
):
    runs, _ = fold([ints([9] * stem + sequence) for sequence in sequences])
    slots, runs = sum(len(run.ids) for run in runs), runs[cached:] or runs
    seen = [run.slots[: end + 1][-(window or 0) :] for run in runs for end in range(run.start, len(run.slots))]
    torch.manual_seed(0)
    (keys, values), q = torch.randn(2, slots, key_heads, width), torch.randn(len(seen), key_heads * sharing, width)
    expected = []
    for query, ancestors in zip(q, seen, strict=True):
        k, v = (stored[ancestors].repeat_interleave(sharing, dim=1) for stored in (keys, values))
        scores = 0.3 * torch.einsum("hd,khd->hk", query, k)
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        expected.append(torch.einsum("hk,khd->hd", scores.softmax(-1), v))
    tiling = attention.Tiling(rows=16, tokens=16 // sharing, keys=16, stages=2)
    plan = torch.tensor(attention.plan_tiles(runs, tiling), dtype=torch.int32)
    plan, q, keys, values = (tensor.to(DEVICE) for tensor in (plan, q, keys, values))
    attention.attend_in_place(Layer(0, 0.3, window, softcap), tiling, plan, q, keys, values)
    torch.testing.assert_close(q.cpu(), torch.stack(expected), atol=1e-5, rtol=0)


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
def test_float16_is_several_times_closer_than_transformers_in_bfloat16(paths, architecture):
    path, completions = paths(architecture), [f"It is {n}." for n in range(48 if ON_GPU else 12)]
    exact, half = (
        np.array([plain.score(PROMPT, each) for each in completions])
        for plain in (Plain(path), Plain(path, dtype=torch.bfloat16))
    )
    for dtype, gain in [("auto" if ON_GPU else "float16", 5), ("bfloat16", 1)]:
        with serving_kernels(path, dtype=dtype) as server:
            ours = np.array(server.scores(prompt=PROMPT, completions=completions))
        assert gain * np.linalg.norm(ours - exact) <= np.linalg.norm(half - exact)


@torch.no_grad()
def test_a_head_of_several_layers_is_right_and_the_same_in_any_batch():
    torch.manual_seed(0)
    head = nn.Sequential(nn.Linear(70, 90), nn.ReLU(), nn.Linear(90, 3, bias=False)).to(DEVICE)
    features = torch.randn(75, 70, device=DEVICE)
    outputs = in_fixed_order(head)(features)
    torch.testing.assert_close(outputs, head(features), atol=1e-5, rtol=0)
    assert torch.equal(in_fixed_order(head)(features[41:42]), outputs[41:42])


def test_a_batch_of_one_token_runs_is_replayed_too(paths, monkeypatch):
    with serving_kernels(paths("llama"), dtype="float32") as server:
        monkeypatch.setattr(forward.TritonForward, "__call__", lambda *_: 1 / 0)
        inputs = [[5, 6, 10 + n] for n in range(40)]
        reply = server.ask("/classify", input=inputs, use_activation=False)
        assert metric(server, "batch_tokens_count") == 1
    plain = Plain(paths("llama"))
    assert [each["probs"][0] for each in reply["data"]] == approx(
        [plain.logits(ids).item() for ids in inputs], abs=1e-4
    )


def test_a_judge_writes_on_the_kernels_what_transformers_generates(tmp_path):
    path, ids = tiny.save(tmp_path, head="causal"), np.arange(5, 25)
    expected = AutoModelForCausalLM.from_pretrained(path).generate(torch.tensor(ids)[None], max_new_tokens=3)[0, 20:]
    with serving_kernels({"only": {"type": "verifier", "path": path}}, rerun, True, dtype="float32") as server:
        assert server.engine.runner.describe().items() >= {"fused": True, "batch_invariant": True}.items()
        [rows] = server.engine.submit([Rendered(ids, ints([19]), writes=3)]).result(60).items
    assert [NextToken.of(row).likeliest for row in rows] == expected.tolist()


def test_every_batch_has_a_graph_and_little_padding():
    sizes = np.array(forward.batch_sizes(16_384))
    assert sizes[-1] == 16_384 and len(sizes) < 64 and not (sizes % kernels.TOKEN_STEP).any()
    assert (np.diff(sizes) <= np.maximum(64, sizes[:-1] / 8)).all()


def _batch_dependent(self, linear, x):
    return kernels.functional.linear(x, linear.weight) * (1 + 1e-6 * (len(x) > 64))


@pytest.mark.parametrize(
    ("broken", "capture", "shown"),
    [
        (None, lambda _: 1 / 0, {"attention": "triton", "fused": True}),
        (None, lambda run: run() or (lambda: None), {"attention": "triton", "fused": True}),
        ((kernels.TritonKernels, "gate", lambda *_: 1 / 0), None, {"fused": False, "batch_invariant": False}),
        ((kernels, "attend_in_place", lambda *_: None), None, {"fused": False}),
        ((choice, "FusedDecoder", None), None, {"fused": False}),
        ((kernels.TritonKernels, "product", _batch_dependent), None, {"fused": True, "batch_invariant": False}),
    ],
    ids=["capture fails", "a stale graph", "a kernel fails", "a kernel is wrong", "fusing fails", "the bits differ"],
)
def test_the_check_at_load_passes_over_what_is_wrong_and_says_so(paths, monkeypatch, caplog, broken, capture, shown):
    if broken:
        monkeypatch.setattr(*broken)
    with serving_kernels(paths("llama"), capture or rerun, "batch_invariant" in shown, dtype="float32") as server:
        assert server.models()["only"].items() >= shown.items()
        scores = server.scores(prompt="?", completions=["a", "b c"])
    assert scores == approx([Plain(paths("llama")).score("?", each) for each in ("a", "b c")], abs=1e-4)
    assert "not used" in caplog.text or "depend on its batch" in caplog.text


@pytest.mark.parametrize("capability", [80, 89, 90])
def test_every_kernel_compiles_for_each_card_within_its_shared_memory(capability):
    # Without -P, transformers would take our kernels.py, beside the script, for the package of that name.
    command = [sys.executable, "-P", ROOT / "tests/support/compile_kernels.py", str(capability)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    compiled = {line.split()[0] for line in done.stdout.splitlines()}
    assert compiled == {"_add_norm", "_gate", "_product", "_tree_attention", "_turn_and_store"}


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("architecture", ["qwen3", "gpt2"])
def test_swaps_give_all_device_memory_back(paths, architecture, real_collector):
    with serving_kernels(paths(architecture), batch_tokens=4096) as server:
        assert server.models()["only"]["attention"].endswith("+graphs")
        held = []
        for _ in range(4):
            server.ask("/models/only/reload")
            held.append(torch.cuda.memory_allocated())
    assert max(held[1:]) <= held[0]
