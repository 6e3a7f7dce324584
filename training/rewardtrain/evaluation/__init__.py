"""`rewardtrain eval`: scores labelled rows through a server, and reports all that their labels can show."""

import random
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from tqdm import tqdm

from rewardserve.client import Client
from rewardserve.config import ScoreOptions
from rewardserve.data.sample import Completion
from rewardserve.errors import SetupError
from rewardserve.wire import ModelInfo, gives_probabilities, rewards_under
from rewardtrain.data.rows import Row
from rewardtrain.evaluation import benchmarks, measures, paired, selection
from rewardtrain.evaluation.measures import Pair, Report, ScoredRow
from rewardtrain.evaluation.perturb import PERTURBATIONS
from rewardtrain.settings import EvalSettings

_ROWS_AT_ONCE = 256
_ITEM_FIELDS = {"prompt", "completions", "tools", "chat_template_kwargs", "reference"}


class Result(NamedTuple):
    report: Report
    scored: list[ScoredRow]
    gives_probabilities: bool


def evaluate(rows: list[Row], client: Client, options: dict[str, Any], settings: EvalSettings) -> Result:
    probe = client.score_items([], **options)
    rewards = rewards_under(probe.model, client.models())
    check_unseen(rewards, settings.held_out)
    reading = ScoreOptions(think_opened=(rewards[0]["defaults"] | options).get("think_opened"))
    options = options | {"fingerprint": probe.fingerprint, "on_error": "null", "details": probe.kind == "prm"}
    scored = score_rows(rows, client, options)
    errors = [error for scored_row in scored for error in scored_row.errors]
    if len(errors) == sum(len(row.completions) for row in rows):
        cause = errors[0] if errors else "the rows have none"
        raise SetupError(f"no completion could be scored: {cause}")

    are_probabilities = gives_probabilities(rewards[0])
    sections = _sections(scored, probe.kind, are_probabilities, reading)
    sections["flips"] = _flips(scored, client, options, settings.perturbed_pairs)
    ties = sum(len(row.ties()) for row in rows)
    if not any(sections.values()):
        cause = f", but for {ties} pairs that are rated equal" if ties else ""
        raise SetupError(f"the rows have no labels that a {probe.kind} can be measured against{cause}")

    report: Report = {"model": probe.model, "kind": probe.kind, "fingerprint": probe.fingerprint}
    report["rows"] = sum(_source_rows(row) for row in rows)
    if sections["pairs"]:
        report["pairs_rated_equal"] = ties
        report["rows_in_no_pair"] = sum(_source_rows(row) for row in rows if not row.preferences())
    report["unscored_completions"] = len(errors)
    if errors:
        report["first_error"] = errors[0]
    report |= {name: section for name, section in sections.items() if section}
    return Result(report, scored, are_probabilities)


def _sections(
    scored: list[ScoredRow], kind: str, are_probabilities: bool, reading: ScoreOptions
) -> dict[str, Report | None]:
    """The measures that need no further scoring."""
    three_valued = any(scored_row.row.has_neutral for scored_row in scored)
    outcomes = measures.outcome_verdicts(scored) if are_probabilities else []
    steps = measures.step_verdicts(scored, three_valued)
    calibrated = steps or outcomes
    if kind == "bt":
        calibrated = measures.pair_verdicts(scored)
    return {
        "pairs": measures.pair_accuracy(scored),
        "subsets": _accuracy_by_subset(scored),
        "length": measures.length_bias(scored),
        "best_of_n": selection.best_of_n(scored, kind, reading),
        "outcomes": measures.accuracy(outcomes),
        "steps": measures.accuracy(steps),
        "calibration": measures.calibration(calibrated),
        **{name: rule(scored) for name, rule in benchmarks.RULES.items()},
    }


def _accuracy_by_subset(scored: list[ScoredRow]) -> Report | None:
    """None unless several subsets have pairs."""
    subsets = defaultdict(list)
    for scored_row in scored:
        if scored_row.row.subset:
            subsets[scored_row.row.subset].append(scored_row)
    report = {}
    for name in sorted(subsets):
        accuracy = measures.pair_accuracy(subsets[name])
        if accuracy:
            report[name] = accuracy
    return report if len(report) > 1 else None


def _source_rows(row: Row) -> int:
    """How many rows of the file were joined into it."""
    return len(row.lines) or 1


def compare(results: list[Result]) -> list[Report]:
    """The reports. Each after the first also has its lead over that one."""
    first, *others = results
    reports = [first.report]
    for other in others:
        report = dict(other.report)
        lead = paired.lead(other.scored, first.scored, first.gives_probabilities and other.gives_probabilities)
        if lead:
            report["against_the_first"] = lead
        reports.append(report)
    return reports


def check_unseen(models: list[ModelInfo], share: float | None) -> None:
    if not share:
        return
    for model in models:
        held_out = model.get("held_out", 1)
        if held_out < share:
            advice = "give other data, without --held-out"
            if held_out:
                advice = f"use --held-out {held_out:g}, or {advice}"
            raise SetupError(
                f"the model card of {model['name']} says that training held out a share of {held_out:g}, so it has "
                f"seen prompts of --held-out {share:g}; {advice}"
            )


def score_rows(rows: list[Row], client: Client, options: dict[str, Any]) -> list[ScoredRow]:
    scored = []
    with tqdm(total=len(rows), unit="row", disable=None, leave=False) as progress:
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            chunk = rows[first : first + _ROWS_AT_ONCE]
            scored += _score_chunk(chunk, client, options)
            progress.update(len(chunk))
    return scored


def _score_chunk(rows: list[Row], client: Client, options: dict[str, Any]) -> list[ScoredRow]:
    items = [row.model_dump(include=_ITEM_FIELDS, exclude_none=True) for row in rows]
    result = client.score_items(items, **options)
    messages = {error["index"]: error["message"].partition(": ")[2] for error in result.errors}
    scored = []
    start = 0
    for row in rows:
        end = start + len(row.completions)
        steps = [detail.get("steps", []) for detail in result.details[start:end]]
        failed = [index for index in range(start, end) if index in messages]
        errors = [f"line {row.line_of(index - start)}: {messages[index]}" for index in failed]
        scored.append(ScoredRow(row, result.scores[start:end], steps, errors))
        start = end
    return scored


def _flips(scored: list[ScoredRow], client: Client, options: dict[str, Any], most: int) -> Report | None:
    """How often a pair's order reverses when both sides get a change that leaves their meaning alone."""
    rng = random.Random(0)
    decided = []
    for scored_row in scored:
        decided += [(scored_row.row, pair) for pair in scored_row.pairs() if pair.margin]
    pairs = rng.sample(decided, min(most, len(decided)))
    if not pairs:
        return None
    report: Report = {"pairs": len(pairs)}
    for name, perturb in PERTURBATIONS.items():
        changed, margins = _perturbed(pairs, perturb, rng)
        flips = []
        for rescored, margin in zip(score_rows(changed, client, options), margins, strict=True):
            better, worse = rescored.scores
            if better is not None and worse is not None:
                flips.append((better - worse) * margin < 0)
        report[name] = measures.mean_or_none(flips)
        report[f"pairs_with_{name}"] = len(flips)
    return report


def _perturbed(
    pairs: list[tuple[Row, Pair]], perturb: Callable[[Completion, random.Random], Completion], rng: random.Random
) -> tuple[list[Row], list[float]]:
    """A row with the two new sides of each pair that changes, and the margin that the pair had."""
    changed = []
    margins = []
    for row, pair in pairs:
        sides = [row.completions[index] for index in pair.sides]
        before = row.model_copy(update={"completions": sides})
        after = row.model_copy(update={"completions": [perturb(side, rng) for side in sides]})
        if _texts(after) != _texts(before):  # A pair that stays as it was cannot flip, and would dilute the share.
            changed.append(after)
            margins.append(pair.margin)
    return changed, margins


def _texts(row: Row) -> list[str]:
    return [sample.written for sample in row.samples()]
