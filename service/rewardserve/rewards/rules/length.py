"""0 up to a length, and falling in a straight line past it."""

import asyncio
from collections.abc import Callable, Mapping

from pydantic import Field, FiniteFloat

from rewardserve.data.sample import Sample, valid_text
from rewardserve.rewards.protocol import ItemScore, Reward, RewardSettings
from rewardserve.rewards.rules.rule import Rule


class Settings(RewardSettings):
    limit: int = Field(gt=0)
    """In characters, or in tokens if there is a tokenizer."""
    slope: FiniteFloat | None = Field(None, gt=0)
    """The penalty for each one past the limit. Default: 1 / limit, so twice the limit gets -1."""
    tokenizer: str | None = None
    """A folder or a Hugging Face id."""

    def build(self, name: str, model: object, parts: Mapping[str, Reward]) -> Reward:
        count_tokens = None
        files = ""
        if self.tokenizer:
            count_tokens, files = _token_counter(self.tokenizer)

        async def check(sample: Sample) -> ItemScore:
            text = valid_text(sample.written)
            length = await asyncio.to_thread(count_tokens, text) if count_tokens else len(text)
            slope = self.slope or 1 / self.limit
            return ItemScore(min(0, self.limit - length) * slope)

        return Rule(name, self, check, lanes=1, built_on=[files])


def _token_counter(source: str) -> tuple[Callable[[str], int], str]:
    """A function that counts a text's tokens, and the fingerprint of the tokenizer's files."""
    from rewardserve.model.files import Folder, fingerprint  # Late: counting characters needs no transformers.

    folder = Folder(source, weights=False)
    backend = folder.tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()

    def count(text: str) -> int:
        return len(backend.encode_batch_fast([text], add_special_tokens=False)[0])

    return count, fingerprint(folder.description_files)
