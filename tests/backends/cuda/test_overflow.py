"""Weights that overflow float16 get bfloat16's scores: never a wrong one, and never an error."""

import numpy as np
import pytest
import torch

from tests.support import tiny
from tests.support.kernels import serving_kernels
from tests.support.plain import Plain
from tests.support.servers import serving
from tests.support.spoiling import change_weights

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
both_kernels = pytest.mark.parametrize("serve", [serving, serving_kernels], ids=["cpu", "triton"])
COMPLETIONS = ["shared", "shared ~ and on", "shared too", "~"]
CHANNEL = 3


def overflowing(folder, architecture, product, outputs=slice(None)):
    """One channel is silent in the first layer but for "~", and makes that product's `outputs` overflow."""
    tiny.save(folder, architecture, bfloat16=True)
    rare = Plain(folder).encode("~")

    def change(weights):
        weights["model.embed_tokens.weight"][:, CHANNEL] = 0
        weights["model.embed_tokens.weight"][rare, CHANNEL] = 16
        weights["model.layers.0.self_attn.o_proj.weight"][CHANNEL] = 0
        weights[f"model.layers.0.{product}.weight"][outputs, CHANNEL] = 2.0**15

    change_weights(folder, change)
    return Plain(folder)


@both_kernels
@pytest.mark.parametrize(
    ("architecture", "product", "outputs"),
    [("llama", "mlp.up_proj", slice(None)), ("llama", "self_attn.v_proj", 0), ("gemma2", "self_attn.k_proj", 0)],
    ids=["in the MLP", "in a value", "in a key under a soft cap"],
)
def test_an_input_that_overflows_runs_in_bfloat16_and_changes_no_other(
    tmp_path, caplog, serve, architecture, product, outputs
):
    plain = overflowing(tmp_path, architecture, product, outputs)
    exact = np.array([plain.score("?", each) for each in COMPLETIONS])
    with serve(tmp_path, dtype="float16") as server:
        assert server.models()["only"]["dtype"] == "float16"
        scores = server.scores(prompt="?", completions=COMPLETIONS)
        assert caplog.text.count("overflowed float16") == 2
        assert [server.scores(prompt="?", completion=each)[0] for each in COMPLETIONS] == scores
    assert (np.abs(scores - exact) <= [0.01, 0.1, 0.01, 0.1]).all()


def test_an_input_that_overflows_finds_room_in_a_cache_that_others_have_claimed(tmp_path):
    plain, stem = overflowing(tmp_path, "llama", "mlp.up_proj"), "#" * 150
    completions = [stem + "~", stem + "a", stem + "^" * 30]
    reward = {"only": {"path": str(tmp_path), "max_length": 220}}
    with serving(reward, dtype="float16", cache_mb=0, batch_tokens=32) as server:
        server.engine.runner.overlaps = True
        scores = server.scores(prompt="?", completions=completions)
    assert scores == pytest.approx([plain.score("?", each) for each in completions], abs=0.1)


def _always(weights):
    for name in ("mlp.up_proj", "mlp.down_proj"):
        weights[f"model.layers.1.{name}.weight"] *= 2**10


def _one_embedding(weights):
    weights["model.embed_tokens.weight"][tiny.byte_tokenizer().encode("~")] *= 2**20


def _vanishing(weights):
    weights["model.layers.1.self_attn.v_proj.weight"] /= 2**20
    weights["model.layers.1.self_attn.o_proj.weight"] *= 2**15


@pytest.mark.parametrize(
    ("serve", "change"),
    [(serving_kernels, _always), *((serving, each) for each in (_always, _one_embedding, _vanishing))],
)
def test_a_model_that_is_beyond_float16_is_served_in_bfloat16(tmp_path, serve, change):
    tiny.save(tmp_path, bfloat16=True)
    change_weights(tmp_path, change)
    with serve(tmp_path, dtype="float16") as server:
        assert server.models()["only"].items() >= {"dtype": "bfloat16", "fused": True}.items()
        scores = server.scores(prompt="?", completions=COMPLETIONS)
    assert scores == pytest.approx([Plain(tmp_path).score("?", each) for each in COMPLETIONS], abs=0.1)


def test_a_true_nan_is_still_an_error(tmp_path):
    overflowing(tmp_path, "llama", "mlp.up_proj")
    with serving(tmp_path, dtype="float16") as server:
        server.engine.runner.backend.wide = lambda runs: torch.full((len(runs[0].ids), 32), torch.nan)
        reply = server.ask(prompt="?", completions=["a", "~"], on_error="null")
    assert reply["scores"][0] is not None and [error["type"] for error in reply["errors"]] == ["non_finite_score"]
