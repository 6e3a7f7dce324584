"""`rewardtrain calibrate`: fits a checkpoint's scale, and stores it beside the weights."""

import math
from collections.abc import Callable, Iterator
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
from rewardtrain.evaluation.measures import Report, ScoredRow
from rewardtrain.settings import CalibrationSettings

_COMPLETIONS = 8
_FEWEST = 10
_COLDEST, _HOTTEST = 1e-3, 1e3
# Each round of the search narrows the range tenfold.
_SEARCH_ROUNDS = 8
_GRID_POINTS = 21
# As a share of the largest score: a smaller spread is only rounding.
_LEAST_SPREAD = 1e-5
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
    stored: dict[str, Any] = {"format_version": 1, "weights": weights, "aggregate": aggregate}
    if settings.temperature:
        judged = _judged(read_groups(settings), model, client, options)
        report = _fit_temperature(judged, model["kind"])
        if model["kind"] == "bt":
            stored["moments"] = (0, report["temperature"])
        else:
            stored["temperature"] = report["temperature"]
    else:
        report = _fit_moments(model, client, options, settings)
        stored["moments"] = (report["mean"], report["std"])
    Calibration.model_validate(stored).write(folder)
    return {"model": model["name"], "kind": model["kind"], **report, "stored_in": str(folder / CALIBRATION_FILE)}


def _fit_moments(model: ModelInfo, client: Client, options: dict[str, Any], settings: CalibrationSettings) -> Report:
    reader = ItemReader(settings.columns, [model])
    prompts = sample_prompts(settings, reader, settings.prompts, _COMPLETIONS)
    items = [prompt.item([sample.completion for sample in prompt.samples]) for prompt in prompts]
    result = client.score_items(items, **options | {"details": False})
    scores = [score for score in result.scores if score is not None]
    if len(scores) < _FEWEST:
        cause = f"; {result.errors[0]['message']}" if result.errors else ""
        raise SetupError(f"a scale needs {_FEWEST} completions or more, and {len(scores)} were scored{cause}")
    if pstdev(scores) <= _LEAST_SPREAD * max(map(abs, scores)):
        raise SetupError("all the completions have the same score, so they show no scale")
    return {"completions": len(scores), "unscored": len(result.errors), "mean": fmean(scores), "std": pstdev(scores)}


def _judged(rows: list[Row], model: ModelInfo, client: Client, options: dict[str, Any]) -> list[Judged]:
    """A bt's pairs, an orm's outcomes or a prm's steps."""
    kind = model["kind"]
    three_valued = any(row.has_neutral for row in rows)
    judged: list[Judged] = []
    for scored in score_rows(rows, client, options | {"aggregate": "last", "details": kind == "prm"}):
        if kind == "bt":
            judged += [([0, pair.margin], 0, 0) for pair in scored.pairs()]
        elif kind == "orm":
            judged += _judged_outcomes(scored)
        else:
            judged += _judged_steps(scored, three_valued)
    return judged


def _judged_outcomes(scored: ScoredRow) -> Iterator[Judged]:
    for _, score, right in scored.labelled_outcomes():
        yield _logits([1 - score, score]), 0, 1 - right


def _judged_steps(scored: ScoredRow, three_valued: bool) -> Iterator[Judged]:
    for _, step, label in scored.labelled_steps():
        logits = _logits(list(step["probs"].values()))
        wrong_class = list(step["probs"]).index("wrong")
        wrong_share, _, _ = step_target(label, three_valued)
        yield logits, wrong_class, wrong_share


def _logits(chances: list[float]) -> list[float]:
    return [math.log(max(chance, _TINY)) for chance in chances]


def _fit_temperature(judged: list[Judged], kind: str) -> Report:
    if len(judged) < _FEWEST:
        raise SetupError(
            f"a temperature needs {_FEWEST} labels or more that suit a {kind}, and there are {len(judged)}"
        )
    logits = np.array([class_logits for class_logits, _, _ in judged])
    wrong_shares = np.array([share for _, _, share in judged])
    _, wrong_class, _ = judged[0]
    # As in Platt's scaling, or else a reward that is always right would get a temperature of 0.
    softened = (wrong_shares * len(judged) + 1) / (len(judged) + 2)

    def loss(temperature: float, targets: NDArray[Any]) -> float:
        scaled = logits / temperature
        of_wrong = scaled[:, wrong_class]
        of_others = np.logaddexp.reduce(np.delete(scaled, wrong_class, axis=1), axis=1)
        return float(np.mean(np.logaddexp(of_wrong, of_others) - targets * of_wrong - (1 - targets) * of_others))

    temperature = _best_temperature(lambda candidate: loss(candidate, softened))
    if temperature > _HOTTEST / 2:
        raise SetupError("the scores agree with these labels no better than chance, so no temperature fits them")
    return {
        "labels": len(judged),
        "temperature": temperature,
        "loss_before": loss(1, wrong_shares),
        "loss_after": loss(temperature, wrong_shares),
    }


def _best_temperature(loss: Callable[[float], float]) -> float:
    low, high = _COLDEST, _HOTTEST
    for _ in range(_SEARCH_ROUNDS):
        grid = np.geomspace(low, high, _GRID_POINTS)
        best = int(np.argmin([loss(temperature) for temperature in grid]))
        low = grid[max(best - 1, 0)]
        high = grid[min(best + 1, len(grid) - 1)]
    return math.sqrt(low * high)
