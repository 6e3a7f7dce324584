"""transformers' own layers on a GPU. All of that path but its two kernels runs here on a CPU."""

from functools import cache, partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from pytest import approx

from rewardserve.backends import architectures
from rewardserve.backends.backbone import Backbone
from rewardserve.backends.cuda import graphs, varlen
from rewardserve.backends.tree import fold
from rewardserve.model.arrays import ints
from tests.support import tiny
from tests.support.engine import forests
from tests.support.flash import stand_in
from tests.support.kernels import rerun
from tests.support.plain import Plain
from tests.support.servers import serving
from tests.support.texts import COMPLETIONS, PROMPT

UNCAPPED = [*tiny.STOCK_LAYERS, "gemma3_text", "llama", "ministral3", "olmo3"]


def make_store(backbone, slots):
    store = backbone.make_store(slots, most_states=100)
    store.fill(slots, torch.nan)
    return store


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return cache(lambda architecture: tiny.save(tmp_path_factory.mktemp(architecture), architecture))


@pytest.fixture
def with_kernel(monkeypatch):
    monkeypatch.setattr(varlen, "has_flash_kernel", lambda _: True)
    monkeypatch.setattr(varlen, "flash_kernel", lambda: stand_in)


@pytest.fixture(scope="module")
def graphed(paths):
    @cache
    def make(architecture):
        backbone = Backbone(Plain(paths(architecture)).model)
        backbone.pack(True)
        eager = varlen.VarlenForward(backbone, make_store(backbone, 300), stand_in)
        sizes = [varlen.Size(8, 24, 3), varlen.Size(24, 60, 5)]
        forward = varlen.GraphedForward(eager, rerun, sizes) if varlen.can_record(backbone) else eager
        return forward, Plain(paths(architecture)).model.base_model

    return make


@pytest.mark.parametrize("architecture", UNCAPPED)
@given(sequences=forests())
@settings(max_examples=10)
@torch.no_grad()
def test_variable_length_batches_and_their_padding_for_graphs(graphed, architecture, sequences):
    forward, plain = graphed(architecture)
    runs, paths = fold([ints(sequence) for sequence in sequences])
    runs = [run._replace(forks=[later.start for later in runs]) for run in runs]
    features = torch.cat([forward(part).clone() for part in (runs[:1], runs[1:3], runs[3:]) if part])
    for sequence, path in zip(sequences, paths, strict=True):
        expected = plain(torch.tensor([sequence])).last_hidden_state[0]
        torch.testing.assert_close(features[path], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", UNCAPPED)
@torch.no_grad()
def test_a_batch_never_reads_a_value_back_to_the_host(paths, architecture):
    # A meta tensor has no values, so any such read raises.
    backbone = Backbone(Plain(paths(architecture), dtype=torch.bfloat16).model.to("meta"))
    backbone.pack(True)
    forward = varlen.VarlenForward(backbone, make_store(backbone, 20), varlen.flash_kernel())
    assert forward(fold([ints([5, 6, 7]), ints([5, 6, 8, 9])])[0]).shape == (5, 32)


@pytest.mark.parametrize(("top_left", "chosen"), [(False, "varlen"), (True, "blocks")])
def test_the_check_allows_for_tokens_that_change_experts_but_not_for_a_wrong_kernel(
    tmp_path, with_kernel, monkeypatch, top_left, chosen
):
    monkeypatch.setattr(varlen, "flash_kernel", lambda: partial(stand_in, top_left=top_left))
    with serving(tiny.save(tmp_path, "gpt_oss", bfloat16=True), dtype="float16") as server:
        assert server.models()["only"]["attention"] == chosen


def test_heads_too_wide_for_the_kernel_go_to_blocks(tmp_path, with_kernel, caplog):
    plain = Plain(tiny.save(tmp_path, "gemma4_text", global_head_dim=512))
    with serving(tmp_path) as server:
        assert server.models()["only"]["attention"] == "varlen" and "is not used" not in caplog.text
        scores = server.scores(prompt=PROMPT, completions=COMPLETIONS)
    assert scores == approx([plain.score(PROMPT, each) for each in COMPLETIONS], abs=1e-4)


@pytest.mark.parametrize("architecture", ["bert", "modernbert"])
def test_an_encoder_runs_on_the_kernel(tmp_path, with_kernel, architecture):
    plain = Plain(tiny.save(tmp_path, architecture, tokenizer=tiny.pair_tokenizer()))
    with serving(tmp_path) as server:
        assert server.models()["only"].items() >= {"path": "unpadded", "attention": "varlen"}.items()
        scores = server.scores(prompt=PROMPT, completions=COMPLETIONS)
    assert scores == approx([plain.pair_score(PROMPT, each) for each in COMPLETIONS], abs=1e-4)


@pytest.mark.parametrize("architecture", ["qwen3", "gpt2"])
@torch.inference_mode()
def test_layers_compile_once_for_all_layers_and_batch_sizes(tmp_path, architecture):
    compiled = []
    torch.compiler.reset()
    layers = {"layer_types": ["full_attention"] * 12} if architecture == "qwen3" else {}
    path = tiny.save(tmp_path, architecture, num_hidden_layers=12, scale_attn_by_inverse_layer_idx=False, **layers)
    backbone, plain = Backbone(Plain(path).model), Plain(path).model.base_model
    backbone.pack(True)
    varlen.compile_layers(backbone, backend=lambda graph, _: compiled.append(graph) or graph)
    forward, counts = varlen.VarlenForward(backbone, make_store(backbone, 100), stand_in), []
    for length in (11, 29, 50):
        ids = np.arange(5, 5 + length)
        expected = plain(torch.tensor(ids)[None]).last_hidden_state[0]
        torch.testing.assert_close(forward(fold([ids])[0]), expected, atol=1e-4, rtol=0)
        counts.append(len(compiled))
    assert 0 < counts[0] == counts[-1] <= 8


@pytest.mark.parametrize(
    ("kernel", "capture", "chosen"),
    [
        (stand_in, rerun, "varlen+graphs"),
        (stand_in, lambda forward: 1 / 0, "varlen"),
        (stand_in, lambda forward: forward().clone, "varlen"),
        (lambda *inputs, **options: stand_in(*inputs, **options, top_left=True), rerun, "blocks"),
    ],
    ids=["all is well", "capture fails", "a graph ignores its inputs", "the kernel aligns wrongly"],
)
def test_the_check_at_load_passes_over_a_wrong_kernel_and_says_so(
    paths, with_kernel, monkeypatch, caplog, kernel, capture, chosen
):
    monkeypatch.setattr(varlen, "flash_kernel", lambda: kernel)
    monkeypatch.setattr(graphs, "graph_capture", lambda: capture)
    monkeypatch.setitem(architectures._BY_MODEL_TYPE, "qwen3", architectures.Abilities(shares_prefixes=True))
    with serving(paths("qwen3")) as server:
        assert server.models()["only"]["attention"] == chosen
        scores = server.scores(prompt=PROMPT, completions=COMPLETIONS)
    assert scores == approx([Plain(paths("qwen3")).score(PROMPT, each) for each in COMPLETIONS], abs=1e-4)
    assert ("is not used" in caplog.text) == (chosen != "varlen+graphs")
