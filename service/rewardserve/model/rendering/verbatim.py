"""Input that a compatibility route received already rendered, as text or as token ids."""

from dataclasses import dataclass, replace

import numpy as np
from transformers import TokenizersBackend

from rewardserve.data.sample import Verbatim, valid_text
from rewardserve.errors import BadReference, InvalidText
from rewardserve.model.arrays import Ints, ints
from rewardserve.model.rendered import Rendered, at_every_token, closed, sequence_position
from rewardserve.model.rendering.draft import MAX_CHARACTERS, check_limit
from rewardserve.model.rendering.pair import PairFrame
from rewardserve.model.rendering.reference import CLIENTS_ENDING, SEPARATOR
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
    tokenizer: TokenizersBackend
    structure: str
    """What the template writes in a plain chat."""

    def render(self, verbatim: Verbatim) -> Rendered:
        content = verbatim.content
        if isinstance(content, str):
            text, ids = self._encode(content, verbatim.add_special_tokens)
        elif not 0 <= min(content, default=0) <= max(content, default=0) < len(self.tokenizer):
            raise InvalidText(f"token ids must be from 0 to {len(self.tokenizer) - 1}")
        else:
            text, ids = "", ints(content)
        rendered = Rendered(ids, sequence_position(ids, self.spec), text=text)
        if self.spec.rendering == "reference" and self.encoder.first_control(SEPARATOR) not in ids[:-1]:
            raise BadReference(f"it needs the prompt and a reference, and then {SEPARATOR}, before what is scored")
        if self.spec.kind == "bt":
            return rendered
        # The caller has placed the markers, so here alone they are looked for. Ordinary text cannot be one.
        marker = self.encoder.first_control(self.spec.step_marker or "")
        if marker is not None:
            positions = np.flatnonzero(ids == marker)
            if len(positions) and self._has_text(ids[positions[-1] + 1 :]):
                raise InvalidText(f"text follows the last {self.spec.step_marker}, where no step's score would see it")
            return replace(rendered, positions=positions)
        return at_every_token(rendered)

    def _has_text(self, ids: Ints) -> bool:
        """Other than the template's own, such as the next turn's header."""
        ordinary_ids = ids[~np.isin(ids, self.encoder.control_ids)]
        text = str(self.tokenizer.decode(ordinary_ids.tolist())).strip()
        if not text:
            return False
        is_structure = ids[0] in self.encoder.control_ids and text in self.structure
        return not is_structure

    def _encode(self, text: str, add_special_tokens: bool) -> tuple[str, Ints]:
        check_limit(len(valid_text(text)), MAX_CHARACTERS, "characters")
        if self.spec.rendering == "reference" and text.endswith(CLIENTS_ENDING):
            text = closed(text.removesuffix(CLIENTS_ENDING), self.spec)
        if add_special_tokens:
            if not text.startswith(self.bos):  # That may be two, of which the template has written one.
                text = self.bos + text.removeprefix(self.tokenizer.bos_token)
            if self.spec.kind == "bt":
                text = closed(text, self.spec).removesuffix(self.eos) + self.eos
        ids = self.encoder.ids(text)
        if self.pair and add_special_tokens:
            ids = self.pair.single(ids)
        return text, ids
