"""`rewardtrain calibrate`: fits a checkpoint's scale, and stores it beside the weights."""

import math
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rewardserve.client import Client
from rewardserve.data.item_reader import ItemReader
from rewardserve.errors import SetupError
from rewardserve.model.calibration import CALIBRATION_FILE, Calibration
from rewardserve.wire import ModelInfo
from rewardtrain.data import read_groups
from rewardtrain.data.prompts import sample_prompts
from rewardtrain.data.rows import Row, step_target
from rewardtrain.evaluation import check_unseen, score_rows
from rewardtrain.evaluation.measures import Report
from rewardtrain.settings import CalibrationSettings

_COMPLETIONS = 8
_FEWEST = 10
_COLDEST, _HOTTEST = 1e-3, 1e3
_TINY = 1e-300

Judged = tuple[list[float], int, float]
"""Each class's logit, which of them means wrong, and how far the label says that it is."""


def calibrate(
    folder: Path, weights: str, client: Client, options: dict[str, Any], settings: CalibrationSettings
) -> Report:
    """`client` must give the raw scores of the `weights` in `folder`."""
    [model] = client.models().values()
    check_unseen([model], settings.held_out)
    aggregate = options.get("aggregate") or model["defaults"]["aggregate"]
    options = options | {"on_error": "null", "normalize": "none"}
    if not settings.temperature:
        report = _fit_moments(model, client, options, settings)
        fitted = {"moments": (report["mean"], report["std"])}
    else:
        report = _fit_temperature(_judged(read_groups(settings), model, client, options), model["kind"])
        fitted = (
            {"moments": (0, report["temperature"])} if model["kind"] == "bt" else {"temperature": report["temperature"]}
        )
    Calibration.model_validate({"format_version": 1, "weights": weights, "aggregate": aggregate} | fitted).write(folder)
    return {"model": model["name"], "kind": model["kind"], **report, "stored_in": str(folder / CALIBRATION_FILE)}


def _fit_moments(model: ModelInfo, client: Client, options: dict[str, Any], settings: CalibrationSettings) -> Report:
    prompts = sample_prompts(settings, ItemReader(settings.columns, [model]), settings.prompts, _COMPLETIONS)
    items = [prompt.item([sample.completion for sample in prompt.samples]) for prompt in prompts]
    result = client.score_items(items, **options | {"details": False})
    scores = [score for score in result.scores if score is not None]
    if len(scores) < _FEWEST:
        cause = f"; {result.errors[0]['message']}" if result.errors else ""
        raise SetupError(f"a scale needs {_FEWEST} completions or more, and {len(scores)} were scored{cause}")
    if pstdev(scores) <= 1e-5 * max(map(abs, scores)):
        raise SetupError("all the completions have the same score, so they show no scale")
    return {"completions": len(scores), "unscored": len(result.errors), "mean": fmean(scores), "std": pstdev(scores)}


def _judged(rows: list[Row], model: ModelInfo, client: Client, options: dict[str, Any]) -> list[Judged]:
    """A bt's pairs, an orm's outcomes or a prm's steps."""
    kind, three_valued = model["kind"], any(row.has_neutral for row in rows)
    scored = score_rows(rows, client, options | {"aggregate": "last", "details": kind == "prm"})
    if kind == "bt":
        return [([0, pair.margin], 0, 0) for each in scored for pair in each.pairs()]
    if kind == "orm":
        outcomes = (pair for each in scored for pair in zip(each.scores, each.row.label or [], strict=False))
        return [(_logits([1 - score, score]), 0, 1 - right) for score, right in outcomes if score is not None]
    return [
        (_logits(list(step["probs"].values())), list(step["probs"]).index("wrong"), step_target(label, three_valued)[0])
        for each in scored
        for steps, labels in zip(each.step_details, each.row.labels or [], strict=False)
        for step, label in zip(steps, labels, strict=False)
        if label is not None
    ]


def _logits(chances: list[float]) -> list[float]:
    return [math.log(max(chance, _TINY)) for chance in chances]


def _fit_temperature(judged: list[Judged], kind: str) -> Report:
    if len(judged) < _FEWEST:
        raise SetupError(
            f"a temperature needs {_FEWEST} labels or more that suit a {kind}, and there are {len(judged)}"
        )
    logits, wrong = np.array([each[0] for each in judged]), np.array([each[2] for each in judged])
    # As in Platt's scaling, or else a reward that is always right would get a temperature of 0.
    softened = (wrong * len(judged) + 1) / (len(judged) + 2)

    def loss(temperature: float, targets: NDArray[Any]) -> float:
        scaled = logits / temperature
        of_wrong = scaled[:, judged[0][1]]
        of_others = np.logaddexp.reduce(np.delete(scaled, judged[0][1], axis=1), axis=1)
        return float(np.mean(np.logaddexp(of_wrong, of_others) - targets * of_wrong - (1 - targets) * of_others))

    low, high = _COLDEST, _HOTTEST
    for _ in range(8):  # Each round narrows the range tenfold.
        grid = np.geomspace(low, high, 21)
        best = int(np.argmin([loss(temperature, softened) for temperature in grid]))
        low, high = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]
    temperature = math.sqrt(low * high)
    if temperature > _HOTTEST / 2:
        raise SetupError("the scores agree with these labels no better than chance, so no temperature fits them")
    losses = {"loss_before": loss(1, wrong), "loss_after": loss(temperature, wrong)}
    return {"labels": len(judged), "temperature": temperature, **losses}
