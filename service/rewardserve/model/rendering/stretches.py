"""A long run of tool calls, rendered a stretch at a time.

Some templates, such as gpt-oss's and Gemma 4's, look through all the other turns for each turn. Each stretch is
rendered amid the rest of the conversation, and what it adds to that text is cut out.
"""

from collections.abc import Callable
from itertools import pairwise

from rewardserve.data.messages import Turn
from rewardserve.data.sample import common_start

# In rounds. Two short stretches come first, and are rendered together too, to see whether that gives the same.
_SHORT, _STRETCH, _LEAST_RUN = 6, 40, 64


def in_stretches(turns: list[Turn], apply: Callable[[list[Turn]], str]) -> str:
    """As `apply(turns)`. That is also what a template gets which numbers its calls, or otherwise ties them together."""
    if len(turns) < _LEAST_RUN or len(starts := _longest_run(turns)[1:]) < _LEAST_RUN:
        return apply(turns)
    before, after = turns[: starts[0]], turns[starts[-1] :]
    stretch = max(_STRETCH, len(before) + len(after))
    cuts = [starts[0], starts[_SHORT], *starts[2 * _SHORT : -1 : stretch], starts[-1]]
    bare, texts = apply(before + after), [apply(before + turns[start:end] + after) for start, end in pairwise(cuts)]
    place = common_start(bare, texts[0])
    for text in texts:
        place = place if text.startswith(bare[:place]) else common_start(bare, text)
    head, tail = bare[:place], bare[place:]
    added = [text[place : len(text) - len(tail)] for text in texts]
    fits = all(text.endswith(tail, place) for text in texts)
    if fits and apply(turns[: cuts[2]] + after) == head + added[0] + added[1] + tail:
        return "".join([head, *added, tail])
    return apply(turns)


def _longest_run(turns: list[Turn]) -> list[int]:
    """Where each of its rounds starts. A round is an assistant's turn and the results that follow it."""
    runs: list[list[int]] = [[]]
    for place, (turn, following) in enumerate(pairwise(turns)):
        if (turn["role"], following["role"]) == ("assistant", "tool"):
            runs[-1].append(place)
        elif turn["role"] != "tool":
            runs.append([])
    return max(runs, key=len)
