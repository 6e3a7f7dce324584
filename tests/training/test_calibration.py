"""`rewardtrain calibrate`, and swaps that bring their own scale, against plain transformers."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from pytest import approx
from safetensors.torch import load_file, save_file

from rewardserve.errors import SetupError
from rewardtrain.calibration import _fit_temperature
from tests.support.files import write_rows
from tests.support.plain import Plain
from tests.support.servers import serving

ROWS = [{"prompt": f"q{n % 5}", "completion": f"{n} four" + " dog" * (n % 7)} for n in range(20)]


@pytest.fixture
def calibrate(run, tmp_path):
    def calibrate(folder, rows, *more):
        data = write_rows(tmp_path / "rows.jsonl", rows)
        return json.loads(run("calibrate", "--model", folder, "--data", data, "--device", "cpu", "--json", *more))

    return calibrate


def stretch(folder, factor):
    weights = load_file(folder / "model.safetensors")
    weights["score.weight"] *= factor
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def test_a_swap_brings_its_own_scale_and_says_how_far_that_moved(calibrate, tmp_path, folders):
    folder = Path(shutil.copytree(folders["bt"], tmp_path / "model"))
    plain = Plain(folder)
    raw = np.array([plain.score(**row) for row in ROWS])
    standard = approx((raw - raw.mean()) / raw.std(), abs=1e-3)

    def reload():
        return server.ask("/models/only/reload")["models"][0]

    with serving({"only": {"path": str(folder), "clip": [-5, 5]}}) as server:
        first = server.models()["only"]["fingerprint"]
        stretch(folder, 2)
        doubled = reload()["scale_move"]
        before = doubled["before"]
        assert doubled["after"] == approx({name: 2 * value for name, value in before.items()}, abs=1e-4)
        assert (doubled["stretch"], doubled["shift"]) == approx((2, before["mean"] / before["std"]), abs=1e-3)
        fitted = calibrate(folder, ROWS)
        assert (fitted["mean"], fitted["std"]) == approx((2 * raw.mean(), 2 * raw.std()), abs=1e-4)
        assert reload()["fingerprint"] != first and server.scores(items=ROWS) == standard
        stretch(folder, 500)
        assert "fitted to other weights" in server.refusal(422, "/models/only/reload")["message"]
        calibrate(folder, ROWS)
        moved = reload()["scale_move"]
        assert (moved["shift"], moved["stretch"]) == approx((0, 1), abs=1e-3) and server.scores(items=ROWS) == standard
        (folder / "reward_scale.json").rename(tmp_path / "kept.json")
        assert "the new bring none" in server.refusal(422, "/models/only/reload")["message"]
    (tmp_path / "kept.json").rename(folder / "reward_scale.json")
    tables = {"raw": {"standardize": False}, "stated": {"std": 1000}}
    with serving({name: table | {"path": str(folder)} for name, table in tables.items()}) as server:
        assert server.scores(model="raw", items=ROWS) == approx(1000 * raw, abs=0.1)
        assert server.scores(model="stated", items=ROWS) == approx(raw, abs=1e-4)


def best_temperature(logits, right):
    """By torch's own loss and optimiser, with Platt's softened labels."""
    inverse, targets = torch.ones((), requires_grad=True), (torch.tensor(right) * len(right) + 1) / (len(right) + 2)
    optimizer = torch.optim.LBFGS([inverse], line_search_fn="strong_wolfe", max_iter=100)

    def loss():
        optimizer.zero_grad()
        value = torch.nn.functional.binary_cross_entropy_with_logits(torch.tensor(logits) * inverse, targets)
        value.backward()
        return value

    optimizer.step(loss)
    return 1 / inverse.item()


@pytest.mark.parametrize("kind", ["bt", "orm", "prm"])
def test_a_temperature_is_fitted_to_labels_and_served(calibrate, tmp_path, folders, kind):
    folder, plain = shutil.copytree(folders[kind], tmp_path / "model"), Plain(folders[kind], per_token=kind != "bt")
    logit_of = {
        "bt": lambda prompt, completion: plain.score(prompt, completion) - plain.score(prompt, "No"),
        "orm": lambda prompt, completion: torch.tensor(plain.token_probs(prompt, completion)[-1]).logit().item(),
        "prm": lambda prompt, completion: plain.step_probs(prompt, [completion])[0, 1].logit().item(),
    }[kind]
    logits = [logit_of(**row) for row in ROWS]
    right = [(logit > 0) != (n % 6 == 0) for n, logit in enumerate(logits)]
    labelled = {
        "bt": lambda said, good: {"chosen": said, "rejected": "No"} if good else {"chosen": "No", "rejected": said},
        "orm": lambda said, good: {"completion": said, "label": good},
        "prm": lambda said, good: {"completions": [said], "labels": [good]},
    }[kind]
    rows = [
        {"prompt": row["prompt"]} | labelled(row["completion"], good) for row, good in zip(ROWS, right, strict=True)
    ]
    stated = {"kind": "orm"} if kind == "orm" else {}
    fitted = calibrate(folder, rows, "--temperature", *(["--kind", "orm"] if stated else []))
    assert fitted["temperature"] == approx(best_temperature(logits, right), rel=1e-2)
    with serving({"only": {"path": str(folder), **stated}}) as server:
        if kind == "bt":
            chance = server.ask("/compare", prompt="q0", chosen=ROWS[0]["completion"], rejected="No")["probability"]
        else:
            [chance] = server.scores(**ROWS[0])
    assert chance == approx(torch.tensor(logits[0] / fitted["temperature"]).sigmoid().item(), abs=1e-3)


def test_a_known_temperature_is_recovered_and_noise_has_none():
    chance = random.Random(0)
    margins = [chance.gauss(0, 6) for _ in range(5000)]
    judged = [([0, margin], 0, float(chance.random() > 1 / (1 + np.exp(-margin / 3)))) for margin in margins]
    assert _fit_temperature(judged, "orm")["temperature"] == approx(3, rel=0.06)
    with pytest.raises(SetupError, match="no better than chance"):
        _fit_temperature([(logits, 0, 1 - wrong) for logits, _, wrong in judged], "orm")


def test_what_cannot_give_a_scale_is_refused(calibrate, tmp_path, folders):
    folder = shutil.copytree(folders["prm"], tmp_path / "model")
    with pytest.raises(SystemExit, match="is no folder"):
        calibrate("demo", ROWS)
    with pytest.raises(SystemExit, match="needs 10 completions or more, and 3"):
        calibrate(folder, ROWS[:3])
    assert not (folder / "reward_scale.json").exists()
    calibrate(folder, ROWS, "--aggregate", "mean")
    with pytest.raises(SetupError, match="calibrated with the aggregate mean"), serving(folder):
        pass
