"""What all combinations share: a part runs once, on the rows that need it, however often it is used."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rewardserve.concurrency import together
from rewardserve.config import ScoreOptions
from rewardserve.data.sample import Sample
from rewardserve.errors import ItemError
from rewardserve.rewards.base import BaseReward
from rewardserve.rewards.protocol import ItemScore, PartScores, Reward, RewardSettings, ScoreBatch
from rewardserve.rewards.scoring import as_read, finished, with_defaults

Results = Mapping[str, Mapping[int, ItemScore | ItemError]]
"""By part, and then by row of the request."""


class Combination(BaseReward):
    """Every part scores every row."""

    def __init__(
        self, name: str, settings: RewardSettings, parts: Mapping[str, Reward], combine: Callable[[list[float]], float]
    ) -> None:
        """`combine` gets the parts' scores in their order."""
        super().__init__(name, settings, (part.fingerprint for part in parts.values()))
        self.parts = parts
        self._combine = combine

    def describe(self) -> dict[str, Any]:
        return {"parts": list(self.parts)}

    async def score(self, samples: Sequence[Sample], options: ScoreOptions) -> ScoreBatch:
        passed_down = {"on_error": options.on_error or "fail", "details": False, "normalize": "none"}
        return await _Plan(self, samples, options.model_copy(update=passed_down)).run()

    def share_out(self, samples: Sequence[Sample], rows: list[int]) -> Mapping[str, list[int]]:
        """The rows that each part must score."""
        return dict.fromkeys(self.parts, rows)

    def gather(self, samples: Sequence[Sample], rows: list[int], results: Results) -> ScoreBatch:
        return ScoreBatch([self.combined({name: results[name][row] for name in self.parts}) for row in rows])

    def combined(self, items: Mapping[str, ItemScore | ItemError]) -> ItemScore | ItemError:
        """One row's score, from its parts'. The detail covers every reward under this one, at any depth."""
        detail: dict[str, Any] = {"parts": {}}
        scores = []
        for name, item in items.items():
            if isinstance(item, ItemError):
                return type(item)(f"{name}: {item}")
            scores.append(item)
            entries = {"parts": item.value, "flags": item.flag, "extras": item.detail.get("extra")}
            for key, entry in entries.items():
                if key in item.detail:
                    detail.setdefault(key, {}).update(item.detail[key])
                if entry is not None:
                    detail.setdefault(key, {})[name] = entry
        value = self._combine([score.value for score in scores])
        truncated = any(score.truncated for score in scores)
        return ItemScore(value, truncated, detail)


@dataclass(eq=False)
class _Run:
    """One reward, under one set of options."""

    reward: Reward
    options: ScoreOptions
    rows: set[int] = field(default_factory=set)
    parts: dict[str, "_Run"] = field(default_factory=dict)


class _Plan:
    """One request's runs. Rows and options go down from the top, all leaves run at once, and results go back up."""

    def __init__(self, top: Combination, samples: Sequence[Sample], options: ScoreOptions) -> None:
        self._samples = samples
        self._runs: dict[tuple[object, ...], _Run] = {}
        self._done: dict[_Run, ScoreBatch] = {}
        self._top = self._add(top, options, list(range(len(samples))))

    async def run(self) -> ScoreBatch:
        leaves = [run for run in self._runs.values() if not isinstance(run.reward, Combination)]
        batches = await together(map(self._score, leaves))
        self._done = dict(zip(leaves, batches, strict=True))
        combined = self._gathered(self._top)
        return replace(
            combined,
            input_tokens=sum(batch.input_tokens for batch in batches),
            computed_tokens=sum(batch.computed_tokens for batch in batches),
            parts=[PartScores(run.reward.name, sorted(run.rows), scores) for run, scores in self._done.items()],
        )

    def _add(self, reward: Reward, options: ScoreOptions, rows: list[int]) -> _Run:
        key = (reward.name, *vars(options).values())
        run = self._runs.setdefault(key, _Run(reward, options))
        new_rows = [row for row in rows if row not in run.rows]
        run.rows.update(new_rows)
        if new_rows and isinstance(reward, Combination):
            for name, part_rows in reward.share_out(self._samples, new_rows).items():
                part = reward.parts[name]
                run.parts[name] = self._add(part, with_defaults(part, options), part_rows)
        return run

    def _read(self, run: _Run) -> Sequence[Sample]:
        return as_read([self._samples[row] for row in sorted(run.rows)], run.options)

    async def _score(self, leaf: _Run) -> ScoreBatch:
        samples = self._read(leaf)
        options = leaf.options
        if len(samples) < len(self._samples):  # An error that it raised would name the wrong item.
            options = options.model_copy(update={"on_error": "null"})
        return finished(leaf.reward, await leaf.reward.score(samples, options), samples, options)

    def _gathered(self, run: _Run) -> ScoreBatch:
        assert isinstance(run.reward, Combination)
        results = {}
        for name, part in run.parts.items():
            if part not in self._done:
                self._done[part] = finished(part.reward, self._gathered(part), self._read(part), part.options)
            results[name] = dict(zip(sorted(part.rows), self._done[part].items, strict=True))
        return run.reward.gather(self._samples, sorted(run.rows), results)
