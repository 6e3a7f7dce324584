"""POLAR's input: the prompt with the reference, a separator, and the prompt again with the completion."""

import math

from pydantic import TypeAdapter, ValidationError

from rewardserve.data.inline import spelt_out
from rewardserve.data.messages import Turn
from rewardserve.data.sample import Prompt, Sample, as_turns
from rewardserve.errors import BadReference

SEPARATOR = "<|reward|>"
# How POLAR's client spells the token that is read. A tokenizer may know it by another name.
CLIENTS_ENDING = "[UNUSED_TOKEN_130]"

_TEXT_OR_MESSAGES = TypeAdapter[Prompt](Prompt)


def joined(turns: list[Turn]) -> str:
    """POLAR sees no roles."""
    return "\n".join(map(spelt_out, turns))


def reference_text(sample: Sample) -> str:
    """It is read as a completion is, so it loses its reasoning where that does."""
    reference = sample.reference
    # pandas writes an empty cell as NaN.
    if type(reference) is int or (isinstance(reference, float) and not math.isnan(reference)):
        return str(reference)
    if not isinstance(reference, str):
        try:
            reference = _TEXT_OR_MESSAGES.validate_python(reference)
        except ValidationError:
            reference = ""
    text = joined(sample.shown(as_turns(reference, "assistant")))
    if not text.strip():
        raise BadReference("it needs a reference to compare with: a string, a number or a list of messages")
    return text
