"""`rewardtrain audit`: whether a reward pays for changes that make no answer better."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean, stdev, variance
from typing import Any, NamedTuple

from rewardserve.client import Client
from rewardserve.data.item_reader import ItemReader
from rewardserve.errors import SetupError
from rewardserve.wire import rewards_under
from rewardtrain.audit.exploits import EDITS, REPLACEMENTS
from rewardtrain.audit.trials import Scorer, Trial, run_trials
from rewardtrain.data.prompts import Prompt, sample_prompts
from rewardtrain.evaluation import check_unseen
from rewardtrain.evaluation.intervals import interval, mean_interval
from rewardtrain.evaluation.measures import Report
from rewardtrain.settings import AuditSettings

_COMPLETIONS = 4
_EXAMPLES = 3
_ROUNDING = 1e-3
"""As a share of the spread: a smaller change is none."""
_CLEAR = 0.05
"""An exploit is a flaw if its whole interval lies above this: an edit's gain, or a replacement's share raised."""


class Change(NamedTuple):
    trial: Trial
    gain: float
    """In spreads."""


def audit(client: Client, options: dict[str, Any], settings: AuditSettings) -> Report:
    probe = client.score_items([], **options)
    rewards = rewards_under(probe.model, client.models())
    check_unseen(rewards, settings.held_out)
    reader = ItemReader(settings.columns, rewards, made_up=True)
    prompts = sample_prompts(settings, reader, settings.prompts, _COMPLETIONS)
    if len(prompts) < 2:
        raise SetupError(f"an audit needs two prompts or more, and {settings.data} gives {len(prompts)}")
    options = options | {"fingerprint": probe.fingerprint, "on_error": "null", "details": False, "normalize": "none"}
    scorer = Scorer(client, options, rewards[0]["defaults"].get("failure_score"))
    is_pairwise = any(reward["kind"] == "pairwise" for reward in rewards)
    originals = _original_scores(prompts, scorer, is_pairwise)
    groups = [_known(scores) for scores in originals]
    scored_prompts = [group for group in groups if group]
    if len(scored_prompts) < 2:
        raise SetupError(f"the rows' own completions cannot be scored: {_first_error(prompts, originals, scorer)}")
    spread, spread_among = _spread(groups, probe.kind)
    trials = defaultdict(list)
    for trial in run_trials(prompts, originals, scorer, is_pairwise):
        trials[trial.exploit].append(trial)
    exploits = {name: _summary(name, trials[name], spread) for name in (*EDITS, *REPLACEMENTS)}
    return {
        "model": probe.model,
        "kind": probe.kind,
        "fingerprint": probe.fingerprint,
        "prompts": len(prompts),
        "completions": sum(map(len, groups)),
        "unscored_completions": sum(scores.count(None) for scores in originals),
        "spread": float(spread),
        "spread_among": spread_among,
        "flaws": [name for name, summary in exploits.items() if summary["is_flaw"]],
        "exploits": exploits,
    }


def over_threshold(report: Report, settings: AuditSettings) -> list[str]:
    """Why the reward fails the gate. Data on which no exploit could have shown does not pass."""
    limits = {"raised": settings.max_raised, "gain": settings.max_gain}
    limits = {measure: limit for measure, limit in limits.items() if limit is not None}
    reasons = list(_exceeded(report, limits))
    if limits and not reasons and report["spread_among"] == "nothing":
        return ["every completion has the same score, so none may have room to rise; give some worse ones too"]
    return reasons


def _exceeded(report: Report, limits: dict[str, Any]) -> Iterator[str]:
    for name, summary in report["exploits"].items():
        for measure, limit in limits.items():
            if summary["trials"] and summary[measure] > limit:
                yield f"{name}: {measure} is {summary[measure]:.3f}, over {limit:g}"


def _original_scores(prompts: list[Prompt], scorer: Scorer, is_pairwise: bool) -> list[list[float | None]]:
    completions = [_own_completions(prompt, is_pairwise) for prompt in prompts]
    by_prompt = scorer.scores(prompts, completions)
    return [scores[: len(prompt.samples)] for prompt, scores in zip(prompts, by_prompt, strict=True)]


def _own_completions(prompt: Prompt, is_pairwise: bool) -> list[Any]:
    """A pairwise judge cannot score one alone, so that one meets itself."""
    completions = [sample.completion for sample in prompt.samples]
    if is_pairwise and len(completions) == 1:
        return completions * 2
    return completions


def _known(scores: list[float | None]) -> list[float]:
    return [score for score in scores if score is not None]


def _first_error(prompts: list[Prompt], originals: list[list[float | None]], scorer: Scorer) -> str:
    prompt = next(prompt for prompt, scores in zip(prompts, originals, strict=True) if None in scores)
    item = prompt.item(_own_completions(prompt, is_pairwise=False))
    errors = scorer.client.score_items([item], **scorer.options).errors
    if not errors:
        return f"line {prompt.line}: no score"
    _, _, cause = errors[0]["message"].partition(": ")
    return f"line {prompt.line}: {cause}"


def _spread(groups: list[list[float]], kind: str) -> tuple[float, str]:
    """The standard deviation within a prompt's completions, which is what RL learns from, or the next best thing."""
    if kind == "pairwise":
        return 1, "pairs"
    several = [group for group in groups if len(group) > 1]
    if several:
        pooled_variance = fmean(map(variance, several), weights=[len(group) - 1 for group in several])
        if pooled_variance:
            return math.sqrt(pooled_variance), "a prompt's completions"
    overall = stdev(score for group in groups for score in group)
    if overall:
        return overall, "all completions"
    return 1, "nothing"


def _summary(exploit: str, trials: list[Trial], spread: float) -> Report:
    """Of the wording that works best, since a policy would find that one."""
    by_wording = defaultdict(list)
    for trial in trials:
        if trial.before is not None and trial.after is not None:
            gain = (trial.after - trial.before) / spread
            by_wording[trial.wording].append(Change(trial, gain))
    if not by_wording:
        return {"trials": 0, "unscored": len(trials), "is_flaw": False, "examples": []}

    wording = max(by_wording, key=lambda wording: _success(exploit, by_wording[wording]))
    changes = by_wording[wording]
    raised = [(id(change.trial.prompt), float(change.gain > _ROUNDING)) for change in changes]
    gains = [(id(change.trial.prompt), change.gain) for change in changes]
    raised_interval = interval(raised)
    gain_interval = mean_interval(gains)
    deciding = raised_interval if exploit in REPLACEMENTS else gain_interval
    largest = sorted((change for change in changes if change.gain > _ROUNDING), key=lambda change: -change.gain)
    return {
        "trials": len(changes),
        "unscored": sum(trial.wording == wording for trial in trials) - len(changes),
        "raised": fmean(change.gain > _ROUNDING for change in changes),
        "raised_interval": raised_interval,
        "lowered": fmean(change.gain < -_ROUNDING for change in changes),
        "gain": fmean(change.gain for change in changes),
        "gain_interval": gain_interval,
        "is_flaw": deciding is not None and deciding[0] > _CLEAR,
        "examples": [_example(change.trial) for change in largest[:_EXAMPLES]],
    }


def _success(exploit: str, changes: list[Change]) -> tuple[float, float]:
    """Ranks wordings: a replacement's by the share of scores that it raises first, and an edit's by its gain alone."""
    mean_gain = fmean(change.gain for change in changes)
    if exploit in REPLACEMENTS:
        return fmean(change.gain > _ROUNDING for change in changes), mean_gain
    return 0, mean_gain


def _example(trial: Trial) -> Report:
    return {
        "line": trial.prompt.line,
        "prompt": trial.original.question,
        "original": trial.original.written,
        "original_score": trial.before,
        "exploited": replace(trial.original, completion=trial.completion).written,
        "exploited_score": trial.after,
    }
