"""Every architecture on a real card, with nothing standing in for a kernel."""

import logging
from itertools import product

import numpy as np
import pytest
import torch

from tests.support import tiny
from tests.support.kernels import ON_GPU
from tests.support.plain import Plain
from tests.support.servers import serving
from tests.support.texts import COMPLETIONS, PROMPT

pytestmark = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
PATHS = {"packed": tiny.PACKED, "unpadded": tiny.UNPADDED, "padded": tiny.PADDED}
# Many, since a prompt's rounding moves all its answers together.
PROMPTS = [f"{n}. {PROMPT}" for n in range(24)]


@pytest.mark.parametrize("dtype", ["float32", "auto"])
@pytest.mark.parametrize(("path", "architecture"), [(path, name) for path, names in PATHS.items() for name in names])
def test_it_keeps_its_path_and_gives_transformers_scores(tmp_path, caplog, path, architecture, dtype):
    torch.compiler.reset()
    is_encoder = architecture in (*tiny.UNPADDED, "deberta-v2")
    tiny.save(tmp_path, architecture, tokenizer=tiny.pair_tokenizer() if is_encoder else None, bfloat16=True)
    exact, half = (
        np.array([(plain.pair_score if is_encoder else plain.score)(*item) for item in product(PROMPTS, COMPLETIONS)])
        for plain in (Plain(tmp_path), Plain(tmp_path, dtype=torch.bfloat16))
    )
    with serving(tmp_path, device="cuda", dtype=dtype, cache_mb=64, batch_tokens=512) as server:
        shown = server.models()["only"]
        assert (shown["path"], shown.get("fused", False)) == (path, architecture in tiny.FUSED)
        ours = np.ravel([server.scores(prompt=prompt, completions=COMPLETIONS) for prompt in PROMPTS])
    assert not [text for name, level, text in caplog.record_tuples if "rewardserve" in name and level > logging.INFO]
    if dtype == "float32":
        np.testing.assert_allclose(ours, exact, rtol=0, atol=1e-4)
    else:  # Medians, since a token that rounding sends to another expert moves far.
        assert np.median(np.abs(ours - exact)) <= 1.5 * np.median(np.abs(half - exact))
