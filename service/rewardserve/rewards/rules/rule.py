"""A reward that scores each completion alone."""

from collections.abc import Awaitable, Callable, Iterable, Sequence

from rewardserve.concurrency import map_concurrently
from rewardserve.config import ScoreOptions
from rewardserve.data.sample import Sample
from rewardserve.rewards.base import BaseReward
from rewardserve.rewards.protocol import ItemScore, RewardSettings, ScoreBatch


class Rule(BaseReward):
    def __init__(
        self,
        name: str,
        settings: RewardSettings,
        check: Callable[[Sample], Awaitable[ItemScore]],
        lanes: int,
        built_on: Iterable[str] = (),
    ) -> None:
        super().__init__(name, settings, built_on)
        self._check = check
        self._lanes = lanes

    async def score(self, samples: Sequence[Sample], options: ScoreOptions) -> ScoreBatch:
        return ScoreBatch(await map_concurrently(samples, self._check, self._lanes))
