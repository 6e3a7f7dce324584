"""A long run of tool calls, rendered a stretch at a time.

Some templates, such as gpt-oss's and Gemma 4's, look through all the other turns for each turn. Each stretch is
rendered amid the rest of the conversation, and what it adds to that text is cut out.
"""

from collections.abc import Callable
from itertools import pairwise

from rewardserve.data.messages import Turn
from rewardserve.data.sample import common_start

# In rounds. Two short stretches come first, and are rendered together too, to see whether that gives the same.
_SHORT = 6
_STRETCH = 40
_LEAST_RUN = 64


def in_stretches(turns: list[Turn], apply: Callable[[list[Turn]], str]) -> str:
    """Gives `apply(turns)`. A template that numbers its calls, or otherwise ties them together, gets them whole."""
    if len(turns) < _LEAST_RUN:
        return apply(turns)
    starts = _longest_run(turns)[1:]
    if len(starts) < _LEAST_RUN:
        return apply(turns)
    before = turns[: starts[0]]
    after = turns[starts[-1] :]
    stretch = max(_STRETCH, len(before) + len(after))
    cuts = [starts[0], starts[_SHORT], *starts[2 * _SHORT : -1 : stretch], starts[-1]]
    bare = apply(before + after)
    texts = [apply(before + turns[start:end] + after) for start, end in pairwise(cuts)]

    place = common_start(bare, texts[0])
    for text in texts:
        if not text.startswith(bare[:place]):
            place = common_start(bare, text)
    head, tail = bare[:place], bare[place:]
    if not all(text.endswith(tail, place) for text in texts):
        return apply(turns)
    added = [text[place : len(text) - len(tail)] for text in texts]
    first_two_together = apply(turns[: cuts[2]] + after)
    if first_two_together != head + added[0] + added[1] + tail:
        return apply(turns)
    return "".join([head, *added, tail])


def _longest_run(turns: list[Turn]) -> list[int]:
    """Where each of its rounds starts. A round is an assistant's turn and the results that follow it."""
    runs: list[list[int]] = [[]]
    for place, (turn, following) in enumerate(pairwise(turns)):
        if (turn["role"], following["role"]) == ("assistant", "tool"):
            runs[-1].append(place)
        elif turn["role"] != "tool":
            runs.append([])
    return max(runs, key=len)
