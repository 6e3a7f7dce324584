"""`--quantize int8` measures its own error, and keeps to its bound."""

import numpy as np
import pytest
import torch

from rewardserve.backends import check
from rewardserve.backends.cpu import int8, onednn
from rewardserve.errors import SetupError
from rewardserve.model.scores import error_within_groups
from rewardserve.processes.serve import load_here
from tests.support import tiny
from tests.support.plain import Plain
from tests.support.servers import configure, serving

pytestmark = pytest.mark.skipif(not onednn.AVAILABLE, reason="needs an x86 CPU")
ITEMS = [{"prompt": f"What is {n} plus two?", "completion": f"The answer is {n * 7}. " * (n % 3)} for n in range(60)]


@pytest.mark.parametrize("architecture", ["qwen2", "gemma3_text", "phi3", "gpt2", "qwen3_5_text"])
@pytest.mark.parametrize("vnni", [False, True] if torch.cpu._is_vnni_supported() else [False])
def test_scores_on_other_text_keep_to_the_bound_in_any_batch(tmp_path, monkeypatch, architecture, vnni):
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: vnni)
    plain = Plain(tiny.save(tmp_path, architecture, initializer_range=0.1))
    exact = np.array([plain.score(**item) for item in ITEMS])
    with serving(tmp_path, quantize="int8", cache_mb=0) as server:
        shown = server.models()["only"]["quantization"]
        together = np.array(server.scores(items=ITEMS))
        alone = np.array([server.scores(**item)[0] for item in ITEMS])
    assert 1e-4 < min(shown["short"], shown["long"]) <= max(shown["short"], shown["long"]) == shown["error"] <= 0.2
    for gap in (together - exact, together - alone):
        assert np.sqrt(np.mean(gap**2)) <= 0.1 * exact.std()


def test_an_error_above_the_bound_stops_the_start(folders, monkeypatch):
    peaks = int8._peaks
    monkeypatch.setattr(int8, "_peaks", lambda rows: 40 * peaks(rows))  # Leaves about three bits.
    with pytest.raises(SetupError, match="too far from the plain forward"):
        load_here(configure(folders["bt"], quantize="int8"))
    monkeypatch.setitem(check._TOLERANCE, torch.int8, 9)
    with pytest.raises(SetupError, match=r"int8 moves its scores by .* the bound is 0\.2"):
        load_here(configure(folders["bt"], quantize="int8"))


def test_the_error_is_a_share_of_the_spread_within_groups():
    """Between the groups, scores differ by 100, and the errors by 5. Neither counts."""
    exact, scores = np.array([0, 2, 100, 102.0]), np.array([0.5, 1.5, 105.5, 106.5])
    assert error_within_groups(scores, exact, [[0, 1], [2, 3]]) == 0.5


def test_it_is_refused_where_it_cannot_run(folders):
    with pytest.raises(SetupError, match="--dtype float32"):
        load_here(configure(folders["bt"], quantize="int8", dtype="bfloat16"))


@pytest.mark.parametrize("shape", [(5, 7), (96, 576), (64, 1536)])
@pytest.mark.parametrize("avx512", [False, True])
def test_the_largest_inputs_overflow_no_sum(monkeypatch, shape, avx512):
    monkeypatch.setattr(onednn, "AVX512", avx512)
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    weight[0], weight[1] = 1, -1
    levels, scales = int8._rounded(weight)
    x = torch.stack([torch.full(shape[1:], 255), *((row > 0) * 255 for row in weight)]).to(torch.uint8)
    expected = (x.double() - 128) @ levels.double().T * scales
    torch.testing.assert_close(onednn.int8_linear(levels, scales, 128)(x).double(), expected, rtol=1e-5, atol=1e-2)
