"""From places in the text that a model reads back to the caller's, where reasoning was added to that or dropped."""

from typing import NamedTuple

from rewardserve.data.messages import Turn
from rewardserve.data.sample import Sample, common_start
from rewardserve.model.arrays import Ints


class Origin(NamedTuple):
    """For one turn. The two texts end alike, and what lies outside that common end lands on its edges."""

    shift: int
    lowest: int
    highest: int

    def place(self, shown: int) -> int:
        return min(max(shown + self.shift, self.lowest), self.highest)

    def places(self, shown: Ints) -> Ints:
        return (shown + self.shift).clip(self.lowest, self.highest)


def origins_of(sample: Sample, shown: list[Turn]) -> list[Origin]:
    """The caller's places count all the assistant's texts, joined with nothing between."""
    if isinstance(sample.completion, list):
        texts = [message.text for message in sample.completion if message.role == "assistant"]
    else:
        texts = [str(sample.completion)]
    origins, start = [], 0
    for given, turn in zip(texts, (turn for turn in shown if turn["role"] == "assistant"), strict=True):
        shift = lowest = 0
        if given != turn["content"]:
            theirs, ours = given.removesuffix("<|return|>").rstrip(), turn["content"].rstrip()
            shift, lowest = len(theirs) - len(ours), len(theirs) - common_start(theirs[::-1], ours[::-1])
        origins.append(Origin(start + shift, start + lowest, start + len(given)))
        start += len(given)
    return origins
