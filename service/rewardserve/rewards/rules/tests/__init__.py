"""The share of unit tests that the completion's code passes, in a sandbox."""

from collections.abc import Mapping

from rewardserve.data.sample import Sample, valid_text
from rewardserve.rewards.protocol import ItemScore, Reward
from rewardserve.rewards.rules.rule import Rule
from rewardserve.rewards.rules.tests.sandbox import Report, Sandbox, SandboxSettings
from rewardserve.rewards.rules.text_rule import shown, verdict


class Settings(SandboxSettings):
    def build(self, name: str, model: object, parts: Mapping[str, Reward]) -> Reward:
        sandbox = Sandbox(self)

        async def check(sample: Sample) -> ItemScore:
            report = await sandbox.run(valid_text(sample.parts.answer), sample.reference, sample.question)
            return _score(report)

        return Rule(name, self, check, self.workers, sandbox.interpreter.versions)


def _score(report: Report) -> ItemScore:
    if report.code == "":
        return verdict(None)
    passed = [outcome == "passed" for outcome in report.outcomes]
    # Tests that an empty solution passes count only beside one that it does not.
    earned = any(passes and not free for passes, free in zip(passed, report.free, strict=True))
    flag = next((outcome for outcome in report.outcomes if outcome in ("timeout", "crash")), None)
    share = sum(passed) / len(passed) if earned else 0
    return ItemScore(share, detail={"passed": passed} | shown(report.code or ""), flag=flag)
