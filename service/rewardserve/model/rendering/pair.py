"""An encoder's input: prompt and completion as a pair of texts."""

from itertools import groupby

import numpy as np
from transformers import TokenizersBackend

from rewardserve.model.arrays import Ints, ints
from rewardserve.model.rendering.text import Tokens

# The tokenizer's numbers for the two texts. Its own tokens have None.
_PROMPT, _COMPLETION = 0, 1
_PAST_THE_END = np.iinfo(np.int32).max


class PairFrame:
    """The tokens and segment types that an encoder's tokenizer puts around a pair of texts."""

    def __init__(self, tokenizer: TokenizersBackend) -> None:
        probe = tokenizer.backend_tokenizer.encode("a", "a")
        runs = groupby(range(len(probe.ids)), key=probe.sequence_ids.__getitem__)
        self._runs = [(side, list(places)) for side, places in runs]
        self._ids = ints(probe.ids)
        self._type_ids = ints(probe.type_ids)
        self._tokens = probe.tokens
        alone = tokenizer.backend_tokenizer.encode("a")
        inside = [place for place, side in enumerate(alone.sequence_ids) if side is not None]
        self._before_single = ints(alone.ids[: inside[0]])
        self._after_single = ints(alone.ids[inside[-1] + 1 :])
        self._typed = "token_type_ids" in tokenizer.model_input_names

    def join(self, prompt: Tokens, completion: Tokens) -> tuple[Tokens, Ints | None]:
        """In the result, `ends` count the completion's characters: 0 before it, and past its end after it."""
        ids, ends, types = [], [], []
        end = 0
        for side, places in self._runs:
            if side == _COMPLETION:
                ids.append(completion.ids)
                ends.append(completion.ends)
                end = _PAST_THE_END
            else:
                run_ids = prompt.ids if side == _PROMPT else self._ids[places]
                ids.append(run_ids)
                ends.append(np.full(len(run_ids), end))
            types.append(np.full(len(ids[-1]), self._type_ids[places[0]]))
        tokens = Tokens(np.concatenate(ids), np.concatenate(ends))
        type_ids = np.concatenate(types) if self._typed else None
        return tokens, type_ids

    def single(self, text: Ints) -> Ints:
        """The ids for one text with no partner."""
        return np.concatenate([self._before_single, text, self._after_single])

    def spell(self, prompt: str, completion: str) -> str:
        pieces = []
        for side, places in self._runs:
            if side == _PROMPT:
                pieces.append(prompt)
            elif side == _COMPLETION:
                pieces.append(completion)
            else:
                pieces += [self._tokens[place] for place in places]
        return "".join(pieces)
