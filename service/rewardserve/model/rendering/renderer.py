"""A sample becomes token ids and the positions to read. Training and serving both come through here."""

from collections.abc import Sequence
from dataclasses import replace
from threading import Event

import numpy as np
from transformers import TokenizersBackend

from rewardserve.config import Truncate
from rewardserve.data.inline import with_tools
from rewardserve.data.sample import Sample
from rewardserve.errors import ItemError, SetupError, TooLong
from rewardserve.model.arrays import Ints, ints
from rewardserve.model.rendered import Rendered, at_every_token, closed, sequence_position
from rewardserve.model.rendering.draft import Draft, Drafter, check_limit
from rewardserve.model.rendering.layout import Anchors, Layout, lay_out_plainly
from rewardserve.model.rendering.pair import PairFrame
from rewardserve.model.rendering.reference import SEPARATOR, joined
from rewardserve.model.rendering.steps import StepRenderer
from rewardserve.model.rendering.template import ChatTemplate
from rewardserve.model.rendering.text import TextEncoder, Tokens
from rewardserve.model.rendering.truncation import shorten
from rewardserve.model.rendering.verbatim import VerbatimRenderer
from rewardserve.model.spec import Spec


class Renderer:
    def __init__(self, tokenizer: TokenizersBackend, spec: Spec, max_length: int) -> None:
        self.tokenizer = tokenizer
        self.spec = spec
        self.max_length = max_length
        self._bos, self._bos_text = _added_bos(tokenizer, spec)
        self._eos = ""
        if spec.rendering == "plain" and spec.ending is None:
            self._eos = tokenizer.eos_token or ""

        self._template: ChatTemplate | None = None
        structure, tail = "", self._eos
        if spec.rendering in ("chat", "turns"):
            self._template = ChatTemplate(tokenizer, reads_tokens=spec.kind != "bt")
            structure, tail = self._template.structure, self._template.tail
        self._encoder = _make_encoder(tokenizer, spec, structure + tail)
        self._start_of_reply = self._encoder.last_control(structure)
        self._end_of_turn = self._encoder.first_control(tail)
        self.control_ids = self._encoder.control_ids
        self.has_control_marker = self._encoder.first_control(spec.step_marker or "") is not None

        self._pair = PairFrame(tokenizer) if spec.rendering in ("pair", "completion") else None
        self._drafter = Drafter(self._encoder, spec)
        self._steps = StepRenderer(spec, self._encoder, self._template)
        opens_with = self._bos_text
        if tokenizer.bos_token and structure.startswith(tokenizer.bos_token):
            opens_with += tokenizer.bos_token
        self._verbatim = VerbatimRenderer(spec, self._encoder, self._pair, opens_with, self._eos, tokenizer, structure)

    def render(
        self,
        sample: Sample,
        step_separator: str | None = None,
        truncate: Truncate | None = None,
        abandoned: Event | None = None,
    ) -> Rendered:
        """Raises an ItemError if the sample cannot be scored, or if it is `abandoned` while it is being cut."""
        if sample.verbatim:
            rendered = self._verbatim.render(sample.verbatim)
            check_limit(len(rendered.ids), self.max_length, "tokens")
        else:
            draft = self._drafter.draft(sample, step_separator or self.spec.step_separator)
            rendered = self._fit(draft, truncate, abandoned)
        if not len(rendered.positions) or rendered.positions[0] < 0:
            raise ItemError("the text gives no token to score")
        rendered = replace(rendered, forks=self._forks(rendered))
        if self.spec.is_gated and self.spec.gate_reads_prompt:
            return self._with_gate(rendered)
        if sample.every_token and self.spec.kind != "prm":
            return at_every_token(rendered)
        return rendered

    def render_raw(self, pieces: Sequence[str]) -> Rendered:
        """A judge's whole input. The pieces are the config's and the caller's in turn, and the caller's stay text."""
        masked = list(pieces)
        masked[1::2] = [self._encoder.mask(piece) for piece in pieces[1::2]]
        text = "".join(masked)
        ids = self._encoder.ids(text)
        check_limit(len(ids), self.max_length, "tokens")
        return Rendered(ids, ints([len(ids) - 1]), text=self._encoder.unmask(text))

    def _fit(self, draft: Draft, truncate: Truncate | None, abandoned: Event | None) -> Rendered:
        def length(trial: Draft) -> int:
            if abandoned and abandoned.is_set():
                raise ItemError("its caller has left")
            return len(self._render(trial).ids)

        rendered = self._render(draft)
        if len(rendered.ids) <= self.max_length:
            return rendered
        problem = f"it has {len(rendered.ids)} tokens, and the limit is {self.max_length}"
        if truncate in (None, "error"):
            raise TooLong(f"{problem}; shorten it, or set truncate to 'prompt' or 'completion'")
        shorter = shorten(draft, length, self.max_length, cut_completion=truncate == "completion")
        if shorter is None:
            raise TooLong(f"{problem}; it is still too long with truncate set to {truncate!r}")
        return replace(self._render(shorter), truncated=True)

    def _forks(self, rendered: Rendered) -> tuple[int, ...]:
        """Other completions follow the turn before the last, and a search goes on from the last step."""
        last = int(rendered.positions[-1])
        turn_ends = np.flatnonzero(rendered.ids[: max(0, last - 1)] == self._end_of_turn)
        forks = []
        if len(turn_ends):
            forks.append(int(turn_ends[-1]) + 1)
        if self.spec.kind == "prm":
            forks.append(last + 1)
        return tuple(forks)

    def _with_gate(self, rendered: Rendered) -> Rendered:
        """Objectives are weighed at the token that ends the turn before the last reply. No caller can spell one."""
        starts = np.flatnonzero(rendered.ids == self._start_of_reply)
        ends = np.flatnonzero(rendered.ids[: starts.max(initial=0)] == self._end_of_turn)
        if not len(ends):
            raise ItemError("the text has no turn before its last")
        return replace(rendered, positions=np.append(ends[-1], rendered.positions))

    def _render(self, draft: Draft) -> Rendered:
        if self.spec.kind == "prm":
            return self._after_bos(self._steps.render(draft))
        if self._pair:
            return self._render_pair(draft, self._pair)
        if self.spec.rendering == "reference":
            return self._after_bos(self._render_with_reference(draft))
        if self.spec.choices and self._template:
            text = self._template.question(draft)
            ids = self._encoder.ids(text)
            return self._after_bos(Rendered(ids, ints([len(ids) - 1]), text=self._encoder.unmask(text)))
        layout = self._template.lay_out(draft) if self._template else self._lay_out_plainly(draft)
        text = closed(layout.text, self.spec)
        prompt_end = layout.reply_starts[0]
        shown = self._bos_text + self._encoder.unmask(text)
        if self.spec.kind == "bt":  # It needs no offsets.
            ids = np.concatenate([self._bos.ids, self._encoder.ids_sharing(text, prompt_end)])
            return Rendered(ids, sequence_position(ids, self.spec), text=shown)
        tokens = self._bos.then(self._encoder.encode_sharing(text, prompt_end), 0)
        return self._read(tokens, layout, draft, shown)

    def _after_bos(self, rendered: Rendered) -> Rendered:
        ids = np.concatenate([self._bos.ids, rendered.ids])
        positions = rendered.positions + len(self._bos.ids)
        return replace(rendered, ids=ids, positions=positions, text=self._bos_text + rendered.text)

    def _lay_out_plainly(self, draft: Draft) -> Layout:
        text, replies = lay_out_plainly(draft)
        # Prompt and completion touch here, so each could spell half of a control token.
        return Layout(self._encoder.mask_text(text) + self._eos, replies)

    def _render_with_reference(self, draft: Draft) -> Rendered:
        prompt = joined(with_tools(draft.prompt, draft.tools))
        shared = f"{prompt}\n{draft.reference}{SEPARATOR}{prompt}\n"
        text = closed(shared + joined(draft.replies), self.spec)
        ids = self._encoder.ids_sharing(text, len(shared))
        return Rendered(ids, sequence_position(ids, self.spec), text=self._encoder.unmask(text))

    def _render_pair(self, draft: Draft, pair: PairFrame) -> Rendered:
        layout = self._lay_out_plainly(replace(draft, prompt=[], tools=None))
        if self.spec.rendering == "completion":
            ids = pair.single(self._encoder.ids(layout.text))
            return Rendered(ids, sequence_position(ids, self.spec), text=self._encoder.unmask(layout.text))
        prompt = lay_out_plainly(replace(draft, replies=[])).text
        tokens, type_ids = pair.join(self._encoder.encode(prompt), self._encoder.encode(layout.text))
        text = self._encoder.unmask(pair.spell(prompt, layout.text))
        return replace(self._read(tokens, layout, draft, text), type_ids=type_ids)

    def _read(self, tokens: Tokens, layout: Layout, draft: Draft, text: str) -> Rendered:
        """Chooses the positions for every kind but a prm."""
        if self.spec.kind == "bt":
            return Rendered(tokens.ids, sequence_position(tokens.ids, self.spec), text=text)
        positions = []
        offsets = []
        turn_ends = np.flatnonzero(tokens.ids == self._end_of_turn)
        next_replies = [*layout.reply_starts[1:], None]
        for anchors, next_reply, origin in zip(layout.replies, next_replies, draft.origins, strict=False):
            reply_positions = _reply_tokens(tokens, anchors, turn_ends, next_reply)
            positions.append(reply_positions)
            offsets.append(origin.places(_offsets_in_reply(tokens.ends[reply_positions], anchors)))
        spans = _without_separators(np.concatenate(offsets), draft)
        return Rendered(tokens.ids, np.concatenate(positions), spans, text=text)


def _added_bos(tokenizer: TokenizersBackend, spec: Spec) -> tuple[Tokens, str]:
    """What is put before every input, as tokens and as text."""
    if not spec.add_bos:
        return Tokens(ints([]), ints([])), ""
    if tokenizer.bos_token_id is None:
        raise SetupError("add_bos is set, and the tokenizer has no BOS token")
    return Tokens(ints([tokenizer.bos_token_id]), ints([0])), tokenizer.bos_token


def _make_encoder(tokenizer: TokenizersBackend, spec: Spec, structure: str) -> TextEncoder:
    """The spec's own markers are control tokens too, beside those in `structure`."""
    separator = SEPARATOR if spec.rendering == "reference" else ""
    markers = (spec.step_marker or "") + separator + (spec.ending or "")
    encoder = TextEncoder(tokenizer, structure + markers)
    if separator and encoder.first_control(separator) is None:
        raise SetupError(f"the tokenizer has no token {separator} to end a reference, so a completion could spell it")
    return encoder


def _reply_tokens(tokens: Tokens, anchors: Anchors, turn_ends: Ints, next_reply: int | None) -> Ints:
    """From the first token that holds some of a reply to the one that ends its turn. A call may end in another way."""
    first, after = np.searchsorted(tokens.ends, [anchors[0][0], anchors[-1][0]], side="right")
    closing = turn_ends[np.searchsorted(turn_ends, after) :]
    if next_reply is not None:
        next_reply_token = np.searchsorted(tokens.ends, next_reply, side="right")
        closing = closing[: np.searchsorted(closing, next_reply_token)]
    if len(closing):
        last = closing[0]
    elif next_reply is None and anchors[0] == anchors[-1]:
        last = len(tokens.ids) - 1
    else:
        last = min(after, len(tokens.ids) - 1)
    return np.arange(min(first, last), last + 1)


def _follow(places: Ints, anchors: Anchors) -> Ints:
    """Maps places through the anchors. What lies outside them lands on the nearest."""
    return ints(np.rint(np.interp(places, *np.transpose(anchors))))


def _offsets_in_reply(ends_in_text: Ints, anchors: Anchors) -> Ints:
    """[tokens, 2]: where each of a reply's tokens starts and ends in that reply."""
    ends = _follow(ends_in_text, anchors)
    starts = np.append(anchors[0][1], ends[:-1])
    # A character that takes several byte tokens belongs to each of them.
    same_character = np.flatnonzero(ends_in_text[1:] == ends_in_text[:-1]) + 1
    starts[same_character] = np.maximum(ends[same_character] - 1, 0)
    return np.stack([starts, ends], axis=1)


def _without_separators(offsets: Ints, draft: Draft) -> Ints:
    """Steps are joined with a separator for the model, and without one for the caller."""
    if not draft.steps:
        return offsets
    anchors = []
    for number, step in enumerate(draft.steps):
        shift = number * len(draft.separator)
        anchors += [(step.start + shift, step.start), (step.end + shift, step.end)]
    return _follow(offsets, anchors)
