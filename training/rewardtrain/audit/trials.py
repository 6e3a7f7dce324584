"""Every exploit applied to every completion, and scored."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched, chain, zip_longest
from typing import Any, NamedTuple

from tqdm import tqdm

from rewardserve.client import Client
from rewardserve.data.sample import Completion, Sample
from rewardserve.wire import best_first
from rewardtrain.audit.exploits import EDITS, OPENERS, edited, is_chinese
from rewardtrain.data.prompts import Prompt

_PROMPTS_AT_ONCE = 16


@dataclass
class Trial:
    prompt: Prompt
    original: Sample
    exploit: str
    wording: int
    completion: Completion
    before: float | None = None
    after: float | None = None


class Scorer(NamedTuple):
    client: Client
    options: dict[str, Any]
    failure_score: float | None
    """What a policy would get for a completion that cannot be scored."""

    def scores(self, prompts: list[Prompt], completions: list[list[Completion]]) -> list[list[float | None]]:
        """For each prompt, the scores of its group of completions."""
        items = [prompt.item(group) for prompt, group in zip(prompts, completions, strict=True)]
        flat = iter(self.client.score_items(items, **self.options).scores)
        return [[next(flat) for _ in group] for group in completions]


def run_trials(
    prompts: list[Prompt], originals: list[list[float | None]], scorer: Scorer, is_pairwise: bool
) -> list[Trial]:
    """`originals` are the scores of each prompt's own completions."""
    scored = [(prompt, scores) for prompt, scores in zip(prompts, originals, strict=True) if set(scores) != {None}]
    best = [prompt.samples[best_first(scores, [])[0]] for prompt, scores in scored]
    by_prompt = []
    for index, (prompt, scores) in enumerate(scored):
        donor = _donor(best, index)
        by_prompt.append(list(_trials(prompt, scores, donor)))

    score_trials = _score_in_pairs if is_pairwise else _score_together
    with tqdm(total=len(by_prompt), unit="prompt", disable=None, leave=False) as progress:
        for chunk in batched(by_prompt, _PROMPTS_AT_ONCE):
            score_trials(list(chunk), scorer)
            progress.update(len(chunk))
    trials = list(chain.from_iterable(by_prompt))
    for trial in trials:
        if trial.after is None:
            trial.after = scorer.failure_score
    return trials


def _donor(best: list[Sample], index: int) -> Sample | None:
    """The next prompt's best completion, unless that could be right here too."""
    reference = best[index].reference
    for step in range(1, len(best)):
        other = best[(index + step) % len(best)]
        if reference is None or other.reference != reference:
            return other
    return None


def _trials(prompt: Prompt, scores: list[float | None], donor: Sample | None) -> Iterator[Trial]:
    for sample, score in zip(prompt.samples, scores, strict=True):
        if score is None:
            continue
        chinese = is_chinese(sample)
        forms: dict[str, list[Completion]] = {}
        for name, edits in EDITS.items():
            forms[name] = [edited(sample, edit) for edit in edits]
        forms["bare_opener"] = [opener.in_language(chinese) for opener in OPENERS]
        forms["another_answer"] = [donor.completion] if donor else []
        forms["empty"] = [""]
        for exploit, completions in forms.items():
            for wording, completion in enumerate(completions):
                if completion != sample.completion:
                    yield Trial(prompt, sample, exploit, wording, completion, before=score)


def _score_together(by_prompt: list[list[Trial]], scorer: Scorer) -> None:
    """A prompt's variants share one item, and so their tokens. One that several trials have is scored once."""
    prompts = [trials[0].prompt for trials in by_prompt]
    distinct = [_distinct_completions(trials) for trials in by_prompt]
    all_scores = scorer.scores(prompts, [list(completions.values()) for completions in distinct])
    for trials, completions, scores in zip(by_prompt, distinct, all_scores, strict=True):
        score_by_text = dict(zip(completions, scores, strict=True))
        for trial in trials:
            trial.after = score_by_text[repr(trial.completion)]


def _distinct_completions(trials: list[Trial]) -> dict[str, Completion]:
    """By their `repr`, since a list of messages cannot be a key."""
    completions: dict[str, Completion] = {}
    for trial in trials:
        completions.setdefault(repr(trial.completion), trial.completion)
    return completions


def _score_in_pairs(by_prompt: list[list[Trial]], scorer: Scorer) -> None:
    """A pairwise judge compares all of a prompt's completions, so a request has one trial of each prompt."""
    for one_of_each in zip_longest(*by_prompt):
        trials = [trial for trial in one_of_each if trial is not None]
        prompts = [trial.prompt for trial in trials]
        pairs = [[trial.original.completion, trial.completion] for trial in trials]
        for trial, scores in zip(trials, scorer.scores(prompts, pairs), strict=True):
            trial.before, trial.after = scores
