"""What each architecture's layers allow. The check at load guards every claim made here."""

from typing import NamedTuple


class Abilities(NamedTuple):
    shares_prefixes: bool = False
    """Tokens meet only in attention. Others may accept our attention and still mix sequences, through a state."""
    fits_fused_layer: bool = False
    """Its layers are RMS norms, rotary attention and a gated MLP, under Llama's or Gemma's names."""


_ROTARY = Abilities(shares_prefixes=True, fits_fused_layer=True)
_BY_MODEL_TYPE = {
    "gemma2": _ROTARY,
    "gemma3_text": _ROTARY,
    "gpt2": Abilities(shares_prefixes=True),
    "llama": _ROTARY,
    "mistral": _ROTARY,
    "qwen2": _ROTARY,
    "qwen3": _ROTARY,
}


def abilities_of(model_type: str) -> Abilities:
    return _BY_MODEL_TYPE.get(model_type, Abilities())
