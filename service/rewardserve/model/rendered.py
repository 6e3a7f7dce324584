"""What rendering gives, and the rules that every way of rendering shares."""

from dataclasses import dataclass, replace

import numpy as np

from rewardserve.model.arrays import Ints, ints
from rewardserve.model.spec import Spec


@dataclass(frozen=True, slots=True, eq=False)
class Rendered:
    ids: Ints
    positions: Ints
    """Where the head is read, rising."""
    offsets: Ints | None = None
    """[positions, 2]: the characters of the caller's completion that each position speaks for."""
    type_ids: Ints | None = None
    text: str = ""
    truncated: bool = False
    writes: int = 1
    """For a judge: the most tokens that it may write, each the likeliest. It gives a row for each."""
    forks: tuple[int, ...] = ()
    """After how many tokens other inputs are likely to leave it. A hybrid model keeps its state there."""

    @property
    def needed_ids(self) -> Ints:
        """In a causal model, what follows the last position read cannot change a score."""
        return self.ids[: self.positions[-1] + 1]


def closed(text: str, spec: Spec) -> str:
    """With the end that the checkpoint was trained on."""
    if spec.strip_newlines:
        text = text.rstrip("\n")
    ending = spec.ending or ""
    if text.endswith(ending.strip(" ")):
        return text
    return text + ending


def sequence_position(ids: Ints, spec: Spec) -> Ints:
    """Where a bt is read, as a list of one. It is empty if there is no token."""
    if not len(ids):
        return ints([])
    if spec.rendering in ("pair", "completion"):
        return ints([0])
    if ids[-1] != spec.pad_token_id:
        return ints([len(ids) - 1])
    unpadded = np.flatnonzero(ids != spec.pad_token_id)
    if not len(unpadded):
        return ints([0])
    return unpadded[-1:]


def at_every_token(rendered: Rendered) -> Rendered:
    return replace(rendered, positions=np.arange(len(rendered.ids)), offsets=None)
