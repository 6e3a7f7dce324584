"""A prm's input: the prompt, and then each step with its marker."""

from itertools import accumulate

import numpy as np

from rewardserve.model.arrays import Ints, ints
from rewardserve.model.rendered import Rendered
from rewardserve.model.rendering.draft import Draft
from rewardserve.model.rendering.layout import fill, plain_opening
from rewardserve.model.rendering.template import ChatTemplate
from rewardserve.model.rendering.text import TextEncoder
from rewardserve.model.spec import Spec


class StepRenderer:
    def __init__(self, spec: Spec, encoder: TextEncoder, template: ChatTemplate | None) -> None:
        self._spec = spec
        self._encoder = encoder
        self._template = template
        self._marker = spec.step_marker or ""
        self._marker_ids = encoder.ids(self._marker)
        self._joiner_ids = encoder.ids(spec.step_joiner)

    def render(self, draft: Draft) -> Rendered:
        if self._spec.rendering == "turns" and self._template:
            text, ids, positions = self._as_turns(draft, self._template)
        else:
            opening = self._template.opening(draft) if self._template else plain_opening(draft)
            opening += self._spec.step_opener
            steps = [step.text for step in draft.steps]
            if self._spec.encode_apart:
                text, ids, positions = self._apart(opening, steps)
            else:
                text, ids, positions = self._together(opening, steps)
        offsets = ints([(step.start, step.end) for step in draft.steps])
        return Rendered(ids, positions, offsets, text=self._encoder.unmask(text))

    def _apart(self, opening: str, steps: list[str]) -> tuple[str, Ints, Ints]:
        """A later step then cannot change the ids, or the score, of an earlier one."""
        pieces = [self._encoder.recent_ids(opening)]
        for step in steps:
            pieces += [self._encoder.recent_ids(step), self._marker_ids, self._joiner_ids]
        marker_ends = np.cumsum([len(piece) for piece in pieces])[2::3]
        ids = np.concatenate(pieces[:-1])  # No joiner follows the last step.
        return "".join(self._pieces(opening, steps)), ids, marker_ends - 1

    def _together(self, opening: str, steps: list[str]) -> tuple[str, Ints, Ints]:
        if not self._template:  # Prompt and step may touch, so each could spell half of a control token.
            touching = self._encoder.mask_text(opening + steps[0])
            steps = [touching[len(opening) :], *steps[1:]]
            opening = touching[: len(opening)]
        pieces = self._pieces(opening, steps)
        text = "".join(pieces)
        tokens = self._encoder.encode_sharing(text, len(opening))
        marker_ends = list(accumulate(map(len, pieces)))[1:]
        return text, tokens.ids, _last_token_to(tokens.ends, marker_ends)

    def _pieces(self, opening: str, steps: list[str]) -> list[str]:
        pieces = [opening]
        joiner = ""
        for step in steps:
            pieces.append(joiner + step + self._marker)
            joiner = self._spec.step_joiner
        return pieces

    def _as_turns(self, draft: Draft, template: ChatTemplate) -> tuple[str, Ints, Ints]:
        """Each step is a user's turn that the marker answers. The model is read where it would write that."""
        asks = [step.text.strip() for step in draft.steps]
        earlier = draft.prompt
        if earlier and earlier[-1]["role"] == "user":
            *earlier, question = earlier
            asks[0] = self._encoder.mask_text(question["content"] + self._spec.step_opener + asks[0])
        answer = {"role": "assistant", "content": self._marker}
        turns = []
        for ask in asks:
            turns += [{"role": "user", "content": ask}, answer]
        frame = template.frame(Draft(earlier, turns, draft.tools, draft.variables))
        layout = fill(frame, [self._marker] * len(asks))
        tokens = self._encoder.encode(layout.text)
        return layout.text, tokens.ids, _last_token_to(tokens.ends, layout.reply_starts)


def _last_token_to(ends: Ints, places: list[int]) -> Ints:
    """For each place in the text, the last token that holds the character before it."""
    first = np.searchsorted(ends, places).clip(max=len(ends) - 1)
    return ints(np.searchsorted(ends, ends[first], side="right") - 1)
