"""What a sum and an ensemble share: each part runs once, however often it is used."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rewardserve.concurrency import together
from rewardserve.config import ScoreOptions
from rewardserve.data.sample import Sample
from rewardserve.errors import ItemError
from rewardserve.rewards.derived import Derived
from rewardserve.rewards.protocol import Reward, RewardSettings, Score, Scores
from rewardserve.rewards.scoring import finished, with_defaults


class Combination(Derived):
    def __init__(
        self, name: str, settings: RewardSettings, parts: Mapping[str, Reward], combine: Callable[[list[float]], float]
    ) -> None:
        """`combine` gets the parts' scores in their order."""
        super().__init__(name, settings, (part.fingerprint for part in parts.values()))
        self._parts, self._combine = parts, combine
        self._below: dict[str, Reward] = {}
        """Everything under it, each once, and after its own parts."""
        for part in parts.values():
            self._below |= (part._below if isinstance(part, Combination) else {}) | {part.name: part}

    def describe(self) -> dict[str, Any]:
        return {"parts": list(self._parts)}

    async def score(self, samples: Sequence[Sample], options: ScoreOptions) -> Scores:
        asked = options.model_copy(update={"on_error": options.on_error or "fail", "details": False})
        own = {name: with_defaults(part, asked) for name, part in self._below.items()}
        leaves = [part for part in self._below.values() if not isinstance(part, Combination)]
        ran = await together(leaf.score(samples, own[leaf.name]) for leaf in leaves)
        raw = {leaf.name: scores for leaf, scores in zip(leaves, ran, strict=True)}
        results: dict[str, Scores] = {}
        for name, part in self._below.items():
            scores = Scores(part._combined(results)) if isinstance(part, Combination) else raw[name]
            results[name] = finished(part, scores, samples, own[name])
        usage = sum(each.input_tokens for each in ran), sum(each.computed_tokens for each in ran)
        return Scores(self._combined(results), *usage, parts=results)

    def _combined(self, results: Mapping[str, Scores]) -> list[Score | ItemError]:
        columns = [results[name].items for name in self._below]
        return [self._item(dict(zip(self._below, row, strict=True))) for row in zip(*columns, strict=True)]

    def _item(self, row: Mapping[str, Score | ItemError]) -> Score | ItemError:
        scores = {}
        for name, item in row.items():
            if isinstance(item, ItemError):
                return type(item)(f"{name}: {item}")
            scores[name] = item
        detail: dict[str, Any] = {"parts": {name: score.value for name, score in scores.items()}}
        if flags := {name: score.flag for name, score in scores.items() if score.flag}:
            detail["flags"] = flags
        value = self._combine([scores[name].value for name in self._parts])
        return Score(value, any(score.truncated for score in scores.values()), detail)
