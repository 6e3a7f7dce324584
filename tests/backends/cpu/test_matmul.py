"""The CPU's kernels. Each CPU chooses its own, and all of them are tested on any."""

import os
import re
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from torch.nn import functional

from rewardserve.backends.cpu import convolution, onednn
from tests.support import tiny
from tests.support.plain import Plain
from tests.support.servers import serving

pytestmark = pytest.mark.skipif(not onednn.AVAILABLE, reason="needs an x86 CPU")


@given(
    rows=st.lists(st.integers(0, 40), min_size=1, max_size=2),
    inputs=st.sampled_from([1, 7, 64, 576]),
    outputs=st.sampled_from([1, 24, 50, 1024]),
    biased=st.booleans(),
)
@settings(max_examples=60)
def test_a_convolution_gives_the_product(rows, inputs, outputs, biased):
    torch.manual_seed(0)
    weight, bias = torch.randn(outputs, inputs) / inputs**0.5, torch.randn(outputs) if biased else None
    x = torch.randn(*rows, 2 * inputs)[..., inputs:]
    got = convolution.float_product(weight, bias)(x)
    torch.testing.assert_close(got, functional.linear(x, weight, bias), rtol=0, atol=1e-5)


def test_rows_that_no_cut_suits_still_get_their_product(monkeypatch):
    monkeypatch.setattr(convolution, "_layout", lambda form, images: images == convolution._USUAL)
    weight, x = torch.eye(53), torch.arange(53.0).expand(701, -1)
    assert torch.equal(convolution.float_product(weight, None)(x), x)


@pytest.mark.parametrize("threads", [2, 16])
def test_no_call_packs_the_weights_again(threads):
    script = f"""
import torch
from rewardserve.backends.cpu.convolution import float_product, int8_product
torch.set_num_threads({threads})
for outputs, inputs in (3072, 576), (1024, 3072):
    ones = torch.ones(outputs, inputs)
    products = {{torch.float32: float_product(ones, None), torch.uint8: int8_product(ones.char(), ones[:, 0], 128)}}
    for dtype, product in products.items():
        for rows in 1, 5, 33, 210, 400, 811, 1024:
            product(x := torch.ones(rows, inputs, dtype=dtype))
            with torch.backends.mkldnn.verbose(1):
                product(x)
"""
    env = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "OMP_WAIT_POLICY": "passive"}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, check=True)
    assert re.findall(r",exec,cpu,(\w+)", done.stdout) == ["convolution"] * 28


@pytest.mark.parametrize("avx512", [False, True])
@pytest.mark.parametrize("architecture", ["qwen2", "gemma2", "gpt2"])
def test_either_cpus_kernels_give_the_plain_scores(tmp_path, monkeypatch, caplog, architecture, avx512):
    monkeypatch.setattr(onednn, "AVX512", avx512)
    plain, completions = Plain(tiny.save(tmp_path, architecture)), ["a", "~" * 200, "^" * 90]
    with serving(tmp_path) as server:
        scores = server.scores(prompt="#" * 60, completions=completions)
    assert scores == approx([plain.score("#" * 60, each) for each in completions], abs=1e-4)
    assert "loading it again" not in caplog.text
