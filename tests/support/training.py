"""Small training runs, their rows, and what they leave behind."""

import json
import math
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

from safetensors.torch import load_file

from rewardtrain import card, run
from rewardtrain.settings import Settings
from tests.support.files import write_rows

ROWS = {
    "bt": [{"prompt": f"Question {n}?", "chosen": "It is four", "rejected": "It is five"} for n in range(16)],
    "orm": [{"prompt": f"Q{n}", "completion": ["five", "four"][n % 2], "label": n % 2 == 1} for n in range(16)],
    "prm": [
        {"prompt": f"Q{n}", "completions": ["four", "dog", "five"][:: (-1) ** n], "labels": [1, 0, -1][:: (-1) ** n]}
        for n in range(16)
    ],
}
UNEVEN = {
    "bt": [
        {"prompt": "Q" * n, "completions": ["a", "b c", "d" * n][: 2 + n % 2], "scores": [2, 1, 0][: 2 + n % 2]}
        for n in range(1, 11)
    ],
    "orm": [{"prompt": f"Q{n}", "completion": "~" * n, "label": n % 3 == 0} for n in range(1, 11)],
    "prm": [{"prompt": f"Q{n}", "completions": ["a"] * n, "labels": [0.25, *[True] * (n - 1)]} for n in range(1, 11)],
}
RATED = [
    {"prompt": "?", "response": "four", "Helpfulness": 4, "verbosity": 1},
    {"prompt": "!", "response": "dog", "Helpfulness": 2, "verbosity": None},
    {"prompt": "?", "response": "five", "Helpfulness": 1, "verbosity": 3},
]


def train(folder, kind, base, rows=None, plotted=False, **settings):
    """Drawing the curves would take most of so small a run's time."""
    data = write_rows(folder / f"{kind}.jsonl", ROWS[kind] if rows is None else rows)
    usual = {"model": str(base), "data": str(data), "output": folder / kind, "epochs": 10, "lr": 1e-2, "cpu": True}
    usual["validation"] = 0
    with nullcontext() if plotted else mock.patch.object(card, "_plot"):
        run.train(kind, Settings(**usual | settings))
    return str((usual | settings)["output"])


def softplus(x):
    return math.log(1 + math.exp(x))


def weights(path):
    return load_file(Path(path) / "model.safetensors")


def history(path):
    return json.loads((Path(path) / "log.json").read_text())
