"""`rewardtrain eval`: scores labelled rows through a server, and reports all that their labels can show."""

import random
from collections import defaultdict
from typing import Any, NamedTuple

from tqdm import tqdm

from rewardserve.client import Client
from rewardserve.config import ScoreOptions
from rewardserve.errors import SetupError
from rewardserve.wire import ModelInfo, gives_probabilities, rewards_under
from rewardtrain.data.rows import Row
from rewardtrain.evaluation import benchmarks, measures, paired, selection
from rewardtrain.evaluation.measures import Report, ScoredRow
from rewardtrain.evaluation.perturb import PERTURBATIONS
from rewardtrain.settings import EvalSettings

_ROWS_AT_ONCE = 256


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
    errors = [error for each in scored for error in each.errors]
    if len(errors) == sum(len(row.completions) for row in rows):
        raise SetupError(f"no completion could be scored: {errors[0] if errors else 'the rows have none'}")
    subsets = defaultdict(list)
    for each in scored:
        subsets[each.row.subset].append(each)
    by_subset = {name: pairs for name, group in subsets.items() if name and (pairs := measures.pair_accuracy(group))}
    outcomes = measures.outcome_verdicts(scored) if gives_probabilities(rewards[0]) else []
    steps = measures.step_verdicts(scored, any(row.has_neutral for row in rows))
    sections = {
        "pairs": measures.pair_accuracy(scored),
        "subsets": dict(sorted(by_subset.items())) if len(by_subset) > 1 else None,
        "length": measures.length_bias(scored),
        "best_of_n": selection.best_of_n(scored, probe.kind, reading),
        "outcomes": measures.accuracy(outcomes),
        "steps": measures.accuracy(steps),
        "calibration": measures.calibration(
            measures.pair_verdicts(scored) if probe.kind == "bt" else steps or outcomes
        ),
        **{name: rule(scored) for name, rule in benchmarks.RULES.items()},
        "flips": _flips(scored, client, options, settings.perturbed_pairs),
    }
    ties, count = sum(len(row.ties()) for row in rows), sum(len(row.lines) or 1 for row in rows)
    if not any(sections.values()):
        cause = f", but for {ties} pairs that are rated equal" if ties else ""
        raise SetupError(f"the rows have no labels that a {probe.kind} can be measured against{cause}")
    head = {"model": probe.model, "kind": probe.kind, "fingerprint": probe.fingerprint, "rows": count}
    if sections["pairs"]:
        head |= {"pairs_rated_equal": ties, "rows_in_no_pair": sum(map(_unpaired, rows))}
    unscored = {"unscored_completions": len(errors)} | ({"first_error": errors[0]} if errors else {})
    shown = {name: section for name, section in sections.items() if section}
    return Result(head | unscored | shown, scored, gives_probabilities(rewards[0]))


def compare(results: list[Result]) -> list[Report]:
    """The reports. Each after the first also has its lead over that one."""
    first, *others = results
    reports = [first.report]
    for other in others:
        lead = paired.lead(other.scored, first.scored, first.gives_probabilities and other.gives_probabilities)
        reports.append(other.report | ({"against_the_first": lead} if lead else {}))
    return reports


def check_unseen(models: list[ModelInfo], share: float | None) -> None:
    for model in models:
        if share and (held_out := model.get("held_out", 1)) < share:
            advice = f"use --held-out {held_out:g}, or " * bool(held_out)
            raise SetupError(
                f"the model card of {model['name']} says that training held out a share of {held_out:g}, so it has "
                f"seen prompts of --held-out {share:g}; {advice}give other data, without --held-out"
            )


def _unpaired(row: Row) -> int:
    return 0 if row.preferences() else len(row.lines) or 1


def score_rows(rows: list[Row], client: Client, options: dict[str, Any]) -> list[ScoredRow]:
    scored = []
    fields = {"prompt", "completions", "tools", "chat_template_kwargs", "reference"}
    with tqdm(total=len(rows), unit="row", disable=None, leave=False) as progress:
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            turn, start = rows[first : first + _ROWS_AT_ONCE], 0
            result = client.score_items([row.model_dump(include=fields, exclude_none=True) for row in turn], **options)
            messages = {error["index"]: error["message"].partition(": ")[2] for error in result.errors}
            for row in turn:
                own = slice(start, start := start + len(row.completions))
                steps = [detail.get("steps", []) for detail in result.details[own]]
                errors = [
                    f"line {row.line_of(n - own.start)}: {messages[n]}"
                    for n in range(own.start, own.stop)
                    if n in messages
                ]
                scored.append(ScoredRow(row, result.scores[own], steps, errors))
            progress.update(len(turn))
    return scored


def _flips(scored: list[ScoredRow], client: Client, options: dict[str, Any], most: int) -> Report | None:
    """How often a pair's order reverses when both sides get a change that leaves their meaning alone."""
    chance = random.Random(0)
    pairs = [(each.row, pair) for each in scored for pair in each.pairs() if pair.margin]
    if not (pairs := chance.sample(pairs, min(most, len(pairs)))):
        return None
    report: Report = {"pairs": len(pairs)}
    for name, perturb in PERTURBATIONS.items():
        changed = []
        for row, pair in pairs:
            sides = [row.completions[n] for n in pair.sides]
            before = row.model_copy(update={"completions": sides})
            after = row.model_copy(update={"completions": [perturb(side, chance) for side in sides]})
            if _texts(after) != _texts(before):  # A pair that stays as it was cannot flip, and would dilute the share.
                changed.append((after, pair.margin))
        again = zip(
            (each.scores for each in score_rows([row for row, _ in changed], client, options)), changed, strict=True
        )
        flips = [(a - b) * margin < 0 for (a, b), (_, margin) in again if a is not None and b is not None]
        report |= {name: sum(flips) / len(flips) if flips else None, f"pairs_with_{name}": len(flips)}
    return report


def _texts(row: Row) -> list[str]:
    return [sample.written for sample in row.samples()]
