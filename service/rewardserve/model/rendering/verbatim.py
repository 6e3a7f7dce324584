"""Input that a compatibility route received already rendered, as text or as token ids."""

from dataclasses import dataclass, replace

import numpy as np

from rewardserve.data.sample import Verbatim, valid_text
from rewardserve.errors import InvalidText
from rewardserve.model.arrays import Ints, ints
from rewardserve.model.rendered import Rendered, at_every_token, closed, sequence_position
from rewardserve.model.rendering.draft import MAX_CHARACTERS, check_limit
from rewardserve.model.rendering.pair import PairFrame
from rewardserve.model.rendering.text import TextEncoder
from rewardserve.model.spec import Spec


@dataclass(frozen=True)
class VerbatimRenderer:
    spec: Spec
    encoder: TextEncoder
    pair: PairFrame | None
    bos: str
    """What this checkpoint's inputs start with. Some clients strip it, and others do not."""
    eos: str
    vocabulary: int

    def render(self, given: Verbatim) -> Rendered:
        if isinstance(given.content, str):
            text, ids = self._encode(given.content, given.add_special_tokens)
        elif not all(0 <= token < self.vocabulary for token in given.content):
            raise InvalidText(f"token ids must be from 0 to {self.vocabulary - 1}")
        else:
            text, ids = "", ints(given.content)
        rendered = Rendered(ids, sequence_position(ids, self.spec), text=text)
        if self.spec.kind == "bt":
            return rendered
        # The caller has placed the markers, so here alone they are looked for. Ordinary text cannot be one.
        if (marker := self.encoder.first_control(self.spec.step_marker or "")) is not None:
            return replace(rendered, positions=np.flatnonzero(ids == marker))
        return at_every_token(rendered)

    def _encode(self, text: str, add_special_tokens: bool) -> tuple[str, Ints]:
        check_limit(len(valid_text(text)), MAX_CHARACTERS, "characters")
        if add_special_tokens:
            text = self.bos + text.removeprefix(self.bos)
            if self.spec.kind == "bt":
                text = closed(text, self.spec).removesuffix(self.eos) + self.eos
        ids = self.encoder.ids(text)
        return text, self.pair.single(ids) if self.pair and add_special_tokens else ids
