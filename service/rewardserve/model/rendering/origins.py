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
    replies = [turn["content"] for turn in shown if turn["role"] == "assistant"]
    origins = []
    start = 0
    for text, reply in zip(texts, replies, strict=True):
        shift = lowest = 0
        if text != reply:
            theirs = text.removesuffix("<|return|>").rstrip()
            ours = reply.rstrip()
            common_end = common_start(theirs[::-1], ours[::-1])
            shift = len(theirs) - len(ours)
            lowest = len(theirs) - common_end
        origins.append(Origin(start + shift, start + lowest, start + len(text)))
        start += len(text)
    return origins
