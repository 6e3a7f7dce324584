"""What a language model that judges gives at the end of its input. It imports no torch."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from rewardserve.model.arrays import Floats

if TYPE_CHECKING:
    from transformers import TokenizersBackend

SHARED_COLUMNS = 4
"""Those after the labels'. They are the same for every judge on an engine."""


class NextToken(NamedTuple):
    """One row of its outputs."""

    logits: Floats
    """[2, labels]: of each label's first token, alone and after a space."""
    log_total: float
    """The log of the sum of exp over the whole vocabulary."""
    top_logit: float
    likeliest: int
    ends: bool
    """Whether that token ends a reply."""

    @classmethod
    def of(cls, row: Floats) -> "NextToken":
        logits = row[:-SHARED_COLUMNS]
        log_total, top_logit, likeliest, ends = row[-SHARED_COLUMNS:].tolist()
        return cls(logits.reshape(2, len(logits) // 2), log_total, top_logit, int(likeliest), bool(ends))


def label_tokens(tokenizer: "TokenizersBackend", labels: Sequence[str]) -> list[list[int]]:
    """In the order of `NextToken.logits`."""
    return [_tokens_of(tokenizer, space + label) for space in ("", " ") for label in labels]


def _tokens_of(tokenizer: "TokenizersBackend", text: str) -> list[int]:
    ids: list[int] = tokenizer.encode(text, add_special_tokens=False)
    # Many tokenizers write the space before a digit as a token of its own.
    if len(ids) > 1 and not str(tokenizer.decode(ids[:1])).strip():
        return ids[1:]
    return ids
