"""The number that the user's own function gives, and the details that it may give beside it."""

from collections.abc import Mapping

from pydantic import Field

from rewardserve.data.sample import Sample
from rewardserve.errors import FunctionFailed
from rewardserve.rewards.protocol import ItemScore, Reward
from rewardserve.rewards.rules.functions import UsersFunction
from rewardserve.rewards.rules.pool import WorkerSettings
from rewardserve.rewards.rules.rule import Rule


class Settings(WorkerSettings):
    function: str = Field(pattern="^.+:.+$")
    """module:name or file.py:name."""
    timeout: float = Field(30, gt=0, le=86_400)

    def build(self, name: str, model: object, parts: Mapping[str, Reward]) -> Reward:
        offered = ["prompt", "completion", "answer", "reasoning", "messages", "reference", "metadata"]
        function = UsersFunction(self.function, offered, self.workers, self.timeout)

        async def check(sample: Sample) -> ItemScore:
            value = await function(sample, completion=sample.text, messages=sample.replies, **sample.parts._asdict())
            extra = None
            if isinstance(value, tuple):
                value, extra = value
            if isinstance(value, str):
                raise FunctionFailed("the function gave text, and not a number")
            if extra:
                return ItemScore(value, detail={"extra": extra})
            return ItemScore(value)

        return Rule(name, self, check, self.workers, [function.fingerprint])
