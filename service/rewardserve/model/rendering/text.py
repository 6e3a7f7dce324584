"""Tokenising in which only the template, never the caller, can make a control token.

Before rendering, `mask` swaps the first character of each control token that the caller spelt for a lone
surrogate. Valid text holds none, and lengths do not change. So whatever control tokens the rendered text
still spells are the template's.
"""

import json
import re
import secrets
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from tokenizers import AddedToken, Encoding, Tokenizer
from transformers import TokenizersBackend

from rewardserve.data.messages import MAX_NESTING
from rewardserve.data.sample import valid_text
from rewardserve.errors import InvalidText
from rewardserve.model.arrays import Ints, ints

# A policy writes these as part of an answer, so they keep their ids.
ANSWER_MARKERS = frozenset({"<think>", "</think>", "<tool_call>", "</tool_call>"})
_NOT_SPACING = re.compile(r"\S")
_FIRST_MASK = 0xD800
_RECENT_CHARACTERS = 2**21
_CHARACTERS_PER_ENTRY = 100


class Tokens(NamedTuple):
    ids: Ints
    ends: Ints
    """Where each token's text ends, in characters."""

    def then(self, rest: "Tokens", at: int) -> "Tokens":
        """Followed by the tokens of the text that starts at character `at`."""
        return Tokens(np.concatenate([self.ids, rest.ids]), np.concatenate([self.ends, rest.ends + at]))


class _Recent[T]:
    """Remembers a function's latest results. They are bounded by their texts' size, which a count would not be."""

    def __init__(self, function: Callable[[str], T]) -> None:
        self._function = function
        self._results: dict[str, T] = {}
        self._size = 0

    def __call__(self, text: str) -> T:
        result = self._results.get(text)
        if result is None:
            self._size += len(text) + _CHARACTERS_PER_ENTRY
            if self._size > _RECENT_CHARACTERS:
                self._results = {}
                self._size = len(text)
            result = self._results[text] = self._function(text)
        return result


class TextEncoder:
    def __init__(self, tokenizer: TokenizersBackend, structure: str) -> None:
        """Control tokens are the special ones, and the added ones that `structure` spells."""
        self._backend: Tokenizer = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = tokenizer.split_special_tokens  # Pickling loses it.
        named = {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id}
        harmless = {tokenizer.unk_token_id} - named  # Any unknown character gives this id.
        self._controls: dict[int, AddedToken] = {
            token_id: token
            for token_id, token in self._backend.get_added_tokens_decoder().items()
            if (token.special or token.content in structure)
            and token.content.strip()
            and token.content not in ANSWER_MARKERS
            and token_id not in harmless
        }
        self._ids = {token.content: token_id for token_id, token in self._controls.items()}
        self.control_ids = list(self._controls)
        spellings = "|".join(map(re.escape, sorted(self._ids, key=len, reverse=True)))
        self._spelling = re.compile(spellings or "(?!)")
        openers = sorted({spelling[0] for spelling in self._ids})
        self._masks = {opener: chr(_FIRST_MASK + n) for n, opener in enumerate(openers)}
        self._unknown_id: int | None = tokenizer.unk_token_id
        self._recent_tokens = _Recent(self.encode)
        self.recent_ids = _Recent(self.ids)
        """As `ids`, for text that is likely to come again: a prompt, or a step of a search."""

    def mask(self, value: Any, depth: int = 0) -> Any:
        """A JSON value of the caller's, with every string in it checked and masked."""
        if isinstance(value, str):
            return self.mask_text(valid_text(value))
        if depth > MAX_NESTING:
            raise InvalidText(f"a value is nested more than {MAX_NESTING} deep")
        if isinstance(value, list):
            return [self.mask(entry, depth + 1) for entry in value]
        if isinstance(value, dict):
            return {self.mask(key): self.mask(entry, depth + 1) for key, entry in value.items()}
        return value

    def mask_text(self, text: str) -> str:
        while self._spelling.search(text):  # One spelling may start inside another.
            text = self._spelling.sub(self._masked_spelling, text)
        return text

    def _masked_spelling(self, match: re.Match[str]) -> str:
        spelling = match[0]
        return self._masks[spelling[0]] + spelling[1:]

    def unmask(self, text: str) -> str:
        for opener, mask in self._masks.items():
            text = text.replace(mask, opener)
        return text

    def first_control(self, text: str) -> int | None:
        match = self._spelling.search(text)
        return self._ids[match[0]] if match else None

    def last_control(self, text: str) -> int | None:
        spellings = self._spelling.findall(text)
        return self._ids[spellings[-1]] if spellings else None

    def encode(self, text: str) -> Tokens:
        """The tokenizer's own ids for masked text, except that the caller's control tokens stay text."""
        if text == self.unmask(text):
            encoding = _encode(self._backend, text)
            if self._is_as_spelt(encoding.ids, text):
                return Tokens(ints(encoding.ids), ints([end for _, end in encoding.offsets]))
        return self._encode_between_controls(text)

    def ids(self, text: str) -> Ints:
        """As `encode`, without the work of placing the tokens in the text."""
        if text == self.unmask(text):
            ids = self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
            if self._is_as_spelt(ids, text):
                return ints(ids)
        return self._encode_between_controls(text).ids

    def encode_sharing(self, text: str, shared: int) -> Tokens:
        """As `encode`, where other texts start with the same `shared` characters: those are encoded once."""
        cut = self._last_cut(text, shared)
        if not cut:
            return self.encode(text)
        return self._recent_tokens(text[:cut]).then(self.encode(text[cut:]), cut)

    def ids_sharing(self, text: str, shared: int) -> Ints:
        cut = self._last_cut(text, shared)
        if not cut:
            return self.ids(text)
        return np.concatenate([self.recent_ids(text[:cut]), self.ids(text[cut:])])

    def _last_cut(self, text: str, end: int) -> int:
        """Merges never cross a control token, so a cut before one changes no id."""
        for match in reversed(list(self._spelling.finditer(text, 0, end))):
            token = self._controls[self._ids[match[0]]]
            if not (token.lstrip or token.normalized or token.single_word):
                return match.start()
        return 0

    def _is_as_spelt(self, ids: list[int], text: str) -> bool:
        """A normaliser can make a control token of a look-alike, such as "＜s＞"."""
        controls = sum(map(self._controls.__contains__, ids))
        return controls <= len(self._spelling.findall(text))

    def _encode_between_controls(self, text: str) -> Tokens:
        pairs: list[tuple[int, int]] = []
        start = 0
        for match in self._spelling.finditer(text):
            token_id = self._ids[match[0]]
            token = self._controls[token_id]
            before = text[start : match.start()]
            if token.lstrip:
                before = before.rstrip()
            pairs += self._encode_literally(before, start)
            start = match.end()
            if token.rstrip:
                start = _after_spacing(text, start)
            pairs.append((token_id, start))
        pairs += self._encode_literally(text[start:], start)
        ids, ends = ints(pairs).reshape(-1, 2).T
        return Tokens(ids, ends)

    def _encode_literally(self, piece: str, start: int) -> Iterable[tuple[int, int]]:
        """The (id, end) of each token of a piece that starts at character `start` and has no control token."""
        literal, stand_in = self._literal
        # SentencePiece adds a space only at the very start, so a later piece needs a token before it.
        lead = stand_in if start else ""
        encoding = _encode(literal, lead + self.unmask(piece))
        tokens = list(zip(encoding.ids, encoding.offsets, strict=True))
        if lead:
            del tokens[:1]
        for token_id, (_, end) in tokens:
            end += start - len(lead)
            if token_id not in self._controls:
                yield token_id, end
                continue
            for character in self._controls[token_id].content:  # Unigram vocabularies hold them as words.
                character_id = literal.token_to_id(character)
                if character_id is None:
                    character_id = self._unknown_id or 0
                yield character_id, end

    @cached_property
    def _literal(self) -> tuple[Tokenizer, str]:
        """A copy of the tokenizer that sees no control tokens, and a token that no caller can spell."""
        state = json.loads(self._backend.to_str())
        for token in state["added_tokens"]:
            token["special"] = token["id"] in self._controls
        literal = Tokenizer.from_str(json.dumps(state))
        literal.encode_special_tokens = True
        stand_in = secrets.token_hex(16)
        literal.add_tokens([AddedToken(stand_in, normalized=False)])
        return literal, stand_in


def _after_spacing(text: str, place: int) -> int:
    match = _NOT_SPACING.search(text, place)
    return match.start() if match else len(text)


def _encode(tokenizer: Tokenizer, text: str) -> Encoding:
    # Of the two calls, only encode_batch lets go of the GIL.
    encodings: list[Encoding] = tokenizer.encode_batch([text], add_special_tokens=False)
    return encodings[0]
