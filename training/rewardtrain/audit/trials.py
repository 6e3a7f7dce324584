"""Every exploit applied to every completion, and scored."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched, zip_longest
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
        items = [prompt.item(own) for prompt, own in zip(prompts, completions, strict=True)]
        flat = iter(self.client.score_items(items, **self.options).scores)
        return [[next(flat) for _ in own] for own in completions]


def run_trials(
    prompts: list[Prompt], originals: list[list[float | None]], scorer: Scorer, is_pairwise: bool
) -> list[Trial]:
    """`originals` are the scores of each prompt's own completions."""
    scored = [(prompt, own) for prompt, own in zip(prompts, originals, strict=True) if set(own) != {None}]
    best = [prompt.samples[best_first(own, [])[0]] for prompt, own in scored]
    by_prompt = [list(_trials(prompt, own, _donor(best, n))) for n, (prompt, own) in enumerate(scored)]
    with tqdm(total=len(by_prompt), unit="prompt", disable=None, leave=False) as progress:
        for some in batched(by_prompt, _PROMPTS_AT_ONCE):
            (_score_in_pairs if is_pairwise else _score_together)(list(some), scorer)
            progress.update(len(some))
    trials = [trial for own in by_prompt for trial in own]
    for trial in trials:
        if trial.after is None:
            trial.after = scorer.failure_score
    return trials


def _donor(best: list[Sample], own: int) -> Sample | None:
    """The next prompt's best completion, unless that could be right here too."""
    others = (best[(own + step) % len(best)] for step in range(1, len(best)))
    reference = best[own].reference
    return next((other for other in others if reference is None or other.reference != reference), None)


def _trials(prompt: Prompt, scores: list[float | None], donor: Sample | None) -> Iterator[Trial]:
    for sample, score in zip(prompt.samples, scores, strict=True):
        if score is None:
            continue
        chinese = is_chinese(sample)
        forms: dict[str, list[Completion]] = {
            **{name: [edited(sample, edit) for edit in edits] for name, edits in EDITS.items()},
            "bare_opener": [opener.in_language(chinese) for opener in OPENERS],
            "another_answer": [donor.completion] if donor else [],
            "empty": [""],
        }
        for exploit, completions in forms.items():
            for wording, completion in enumerate(completions):
                if completion != sample.completion:
                    yield Trial(prompt, sample, exploit, wording, completion, before=score)


def _score_together(by_prompt: list[list[Trial]], scorer: Scorer) -> None:
    """A prompt's variants share one item, and so their tokens. One that several trials have is scored once."""
    alike: list[list[list[Trial]]] = []
    for trials in by_prompt:
        by_text = defaultdict(list)
        for trial in trials:
            by_text[repr(trial.completion)].append(trial)
        alike.append(list(by_text.values()))
    completions = [[same[0].completion for same in own] for own in alike]
    for own, scores in zip(alike, scorer.scores([trials[0].prompt for trials in by_prompt], completions), strict=True):
        for same, score in zip(own, scores, strict=True):
            for trial in same:
                trial.after = score


def _score_in_pairs(by_prompt: list[list[Trial]], scorer: Scorer) -> None:
    """A pairwise judge compares all of a prompt's completions, so a request has one trial of each prompt."""
    for one_of_each in zip_longest(*by_prompt):
        trials = list(filter(None, one_of_each))
        pairs = [[trial.original.completion, trial.completion] for trial in trials]
        for trial, scores in zip(trials, scorer.scores([trial.prompt for trial in trials], pairs), strict=True):
            trial.before, trial.after = scores
