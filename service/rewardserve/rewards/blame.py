"""Finds what caused an item's error. Only an error that the completion caused may get the failure score.

A fault in the data or the set-up would give that score to every rollout, and a run would have nothing to learn from.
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
        if len(failed) < len(tried):
            continue
        for index in group:
            error = errors[index]
            if all(_explains(trial, error) for trial in failed):
                faults[index] = error if type(error) is type(failed[0]) else failed[0]
    return faults


def _contexts(samples: Sequence[Sample], indices: list[int]) -> list[list[int]]:
    """Groups the indices of samples that differ only in their completions."""
    # The completions of one item share the same objects, so its key is made only once.
    key_by_ids: dict[tuple[int, ...], str] = {}
    groups: dict[str, list[int]] = {}
    for index in indices:
        sample = samples[index]
        extras = sample.reference, sample.metadata, sample.chat_template_kwargs
        ids = tuple(map(id, (sample.prompt, sample.tools, *extras)))
        if ids not in key_by_ids:
            key_by_ids[ids] = prompt_key(sample) + repr(extras)
        groups.setdefault(key_by_ids[ids], []).append(index)
    return list(groups.values())


def _with_completion(sample: Sample, text: str) -> Sample:
    return replace(sample, completion=text, verbatim=None, as_sent=None, think_opened=False)


def _explains(trial: ItemError, error: ItemError) -> bool:
    """A user's function may reject the harmless text for another reason, say for not being JSON."""
    return not isinstance(trial, FunctionFailed) or str(trial) == str(error)
