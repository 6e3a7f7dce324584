"""How far each cheaper arithmetic is from float32, on SmolLM2 with a head trained on helpfulness.

The error is a share of the scores' spread among one prompt's completions. A CPU rounds where a GPU's kernels do.
"""

import argparse
from itertools import combinations
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoModel

from benchmarks.load import post_all
from benchmarks.models import BACKBONE
from benchmarks.server import running
from benchmarks.workloads import Body, Rows, long_rollouts, math
from rewardserve.model.scores import Values, error_within_groups

_HEAD = Path(__file__).with_name("helpfulness_head")
_WAYS = {"float16": ["--dtype", "float16"], "bfloat16": ["--dtype", "bfloat16"], "int8": ["--quantize", "int8"]}
_GROUP = 4


def compare(scores: Values, exact: Values) -> tuple[float, float]:
    """The error, and the share of a group's pairs whose order flips. Each row is a group."""
    first, second = np.array(list(combinations(range(exact.shape[1]), 2))).T
    flipped = np.sign(scores[:, first] - scores[:, second]) != np.sign(exact[:, first] - exact[:, second])
    return error_within_groups(scores, exact, range(len(exact))), float(flipped.mean())


def served(options: list[str], bodies: list[Body]) -> tuple[Values, list[Any]]:
    with running("rewardserve", "serve", _HEAD, *options) as server:
        [shown] = httpx.get(f"{server.url}/models", trust_env=False).json()["models"]
        print({key: shown.get(key) for key in ("attention", "dtype", "quantization")})
        scores = [reply["scores"] for reply in post_all(f"{server.url}/score", bodies).replies]
        rendered = post_all(f"{server.url}/render", bodies).replies
    return np.array(scores), [item["token_ids"] for reply in rendered for item in reply["items"]]


@torch.inference_mode()
def plain(dtype: torch.dtype, device: str, sequences: list[Any]) -> Values:
    model, head = AutoModel.from_pretrained(BACKBONE, dtype=dtype).to(device), load_file(_HEAD / "head.safetensors")
    last = [model(torch.tensor([ids], device=device), use_cache=False).last_hidden_state[0, -1] for ids in sequences]
    logits = torch.stack(last).cpu() @ head["weight"].to(dtype).T
    return np.array(logits.tolist()).reshape(-1, _GROUP)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rounding", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of files that docs/data.md lists")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--short", type=int, default=96, help="groups of 4 GSM8K solutions")
    parser.add_argument("--long", type=int, default=8, help="groups of 4 rollouts, each 12 solutions long")
    parser.add_argument("--only", nargs="+", choices=_WAYS, default=list(_WAYS))
    flags = parser.parse_args()
    rows = Rows(flags.data, seed=0)
    bodies = math(rows, flags.short) + long_rollouts(rows, flags.long, _GROUP)
    results = {}
    for name in flags.only:
        results[name], sequences = served([*_WAYS[name], "--device", flags.device], bodies)
    results["transformers, bfloat16"] = plain(torch.bfloat16, flags.device, sequences)
    exact = plain(torch.float32, flags.device, sequences)
    print("| Arithmetic | Short: error | Pairs that flip | Long: error | Pairs that flip |\n|---|---|---|---|---|")
    for name, scores in results.items():
        parts = slice(flags.short), slice(flags.short, None)
        print(f"| {name} |", *(f"{share:.1%} |" for part in parts for share in compare(scores[part], exact[part])))


if __name__ == "__main__":
    main()
