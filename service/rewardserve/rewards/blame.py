"""Whose fault a bad item is. Only the completion's own may get the failure score.

A fault of the data or the set-up would give it to every rollout, and a run would go on with nothing to learn from.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from rewardserve.data.sample import Sample, prompt_key
from rewardserve.errors import BadReference, FunctionFailed, ItemError
from rewardserve.rewards.protocol import Score, Scores

# Two, so that a pairwise judge has something to compare.
_HARMLESS = ("0", "1")


async def completions_at_fault(
    samples: Sequence[Sample], results: Scores, score: Callable[[Sequence[Sample]], Awaitable[Scores]]
) -> set[int]:
    """Those of the bad items that would not have failed so with a harmless completion."""
    suspects = {index: item for index, item in enumerate(results.items) if isinstance(item, ItemError)}
    suspects = {index: error for index, error in suspects.items() if type(error) not in (ItemError, BadReference)}
    if not suspects:
        return set()
    contexts = _contexts(samples, list(suspects))
    trials = await score([_with_completion(samples[group[0]], text) for group in contexts for text in _HARMLESS])
    at_fault = set()
    for number, group in enumerate(contexts):
        tried = trials.items[number * len(_HARMLESS) : (number + 1) * len(_HARMLESS)]
        at_fault |= {index for index in group if not all(_fails_alike(suspects[index], trial) for trial in tried)}
    return at_fault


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
    return replace(sample, completion=text, verbatim=None, as_sent=None)


def _fails_alike(error: ItemError, trial: Score | ItemError) -> bool:
    if not isinstance(trial, ItemError):
        return False
    # A user's function may reject the harmless completion too, as one that wants JSON would.
    return str(trial) == str(error) if isinstance(trial, FunctionFailed) else True
