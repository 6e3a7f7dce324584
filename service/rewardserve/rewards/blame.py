"""Whose fault a bad item is. Only the completion's own may get the failure score.

A fault of the data or the set-up would give it to every rollout, and a run would go on with nothing to learn from.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from rewardserve.data.sample import Sample, prompt_key
from rewardserve.errors import BadReference, FunctionFailed, ItemError, UnknownRoute
from rewardserve.rewards.protocol import ScoreBatch

# Two, so that a pairwise judge has something to compare.
_HARMLESS = ("0", "1")
# A plain ItemError is a kind of message that the checkpoint cannot take.
_NEVER_THE_COMPLETIONS = (BadReference, UnknownRoute, ItemError)


async def other_faults(
    samples: Sequence[Sample], results: ScoreBatch, score: Callable[[Sequence[Sample]], Awaitable[ScoreBatch]]
) -> dict[int, ItemError]:
    """The bad items that fail with a harmless completion too, each with its true cause."""
    errors = {index: item for index, item in enumerate(results.items) if isinstance(item, ItemError)}
    faults = {index: error for index, error in errors.items() if type(error) in _NEVER_THE_COMPLETIONS}
    contexts = _contexts(samples, [index for index in errors if index not in faults])
    if not contexts:
        return faults
    trials = await score([_with_completion(samples[group[0]], text) for group in contexts for text in _HARMLESS])
    for number, group in enumerate(contexts):
        tried = trials.items[number * len(_HARMLESS) : (number + 1) * len(_HARMLESS)]
        failed = [trial for trial in tried if isinstance(trial, ItemError)]
        for index in group:
            if len(failed) == len(tried) and all(_explains(trial, errors[index]) for trial in failed):
                faults[index] = errors[index] if type(errors[index]) is type(failed[0]) else failed[0]
    return faults


def _contexts(samples: Sequence[Sample], indices: list[int]) -> list[list[int]]:
    """The indices that differ only in their completions."""
    names: dict[tuple[int, ...], str] = {}  # The completions of one item share these objects.
    groups: dict[str, list[int]] = {}
    for index in indices:
        sample = samples[index]
        beside = sample.reference, sample.metadata, sample.chat_template_kwargs
        key = tuple(map(id, (sample.prompt, sample.tools, *beside)))
        if key not in names:
            names[key] = prompt_key(sample) + repr(beside)
        groups.setdefault(names[key], []).append(index)
    return list(groups.values())


def _with_completion(sample: Sample, text: str) -> Sample:
    return replace(sample, completion=text, verbatim=None, as_sent=None, think_opened=False)


def _explains(trial: ItemError, error: ItemError) -> bool:
    """A user's function may reject the harmless completion for its own sake, as one that wants JSON would."""
    return not isinstance(trial, FunctionFailed) or str(trial) == str(error)
