"""The one scoring path, onto which every route translates."""

import logging
from collections.abc import Awaitable, Sequence
from typing import Protocol
from weakref import WeakKeyDictionary

from fastapi import Request

from rewardserve.api.gate import while_connected
from rewardserve.api.monitoring.metrics import Metrics
from rewardserve.api.monitoring.recorder import Recorder
from rewardserve.api.traffic import Traffic
from rewardserve.config import Config, ScoreOptions, ServerOptions
from rewardserve.data.sample import Sample
from rewardserve.errors import ItemError, OtherWeights
from rewardserve.failure_log import FailureLog
from rewardserve.model.rendering.policy import Policy, load_policy
from rewardserve.rewards import scoring
from rewardserve.rewards.catalog import Catalog
from rewardserve.rewards.protocol import Reward
from rewardserve.rewards.voting import Answer
from rewardserve.wire import ScaleMove


class Central(Protocol):
    """What a front asks of the coordinator, besides scores."""

    def reload(self, name: str) -> Awaitable[dict[str, ScaleMove | None]]: ...

    def equal_answers(self, question: str, replies: list[str]) -> Awaitable[list[Answer]]: ...


class Service:
    def __init__(
        self,
        catalog: Catalog,
        central: Central,
        metrics: Metrics,
        traffic: Traffic,
        policy: Policy | None,
        options: ServerOptions,
    ) -> None:
        self.catalog = catalog
        self.central = central
        self.metrics = metrics
        self.traffic = traffic
        self._policy = policy
        self.recorder: Recorder | None = None
        if options.record:
            self.recorder = Recorder(options.record, options.record_mb * 2**20, metrics.recorded)
        self._assumed: WeakKeyDictionary[object, Policy] = WeakKeyDictionary()
        self._failures = FailureLog(logging.getLogger(__name__))

    def find(self, http: Request, name: str | None, fingerprint: str | None) -> Reward:
        """The catalog holds the reward, even through a reload, until the gate has finished with the request."""
        reward = self.catalog.find(name)
        self.catalog.hold(id(http.scope["state"]), reward)
        if fingerprint not in (None, reward.fingerprint):
            raise OtherWeights(
                f"{reward.name} now has the fingerprint {reward.fingerprint}, and not {fingerprint!a:.80}"
            )
        return reward

    def find_for(self, http: Request, name: str | None = None) -> Reward:
        """For a foreign client, which can set only the URL: its query may name the model and the fingerprint."""
        query = http.query_params
        return self.find(http, query.get("model", name or None), query.get("fingerprint"))

    async def score(
        self, http: Request, reward: Reward, samples: Sequence[Sample], asked: ScoreOptions
    ) -> scoring.ScoringResult:
        http.state.fingerprint = reward.fingerprint
        scored = await while_connected(http, scoring.score(reward, samples, asked))
        self.metrics.scored(reward.name, samples, scored.results)
        if self.recorder:
            self.recorder.add(samples, scored)
        if scoring.has_failure_score(reward):
            items = enumerate(scored.results.items)
            error_types = {index: item.type for index, item in items if isinstance(item, ItemError)}
            self._failures.add(reward.name, scored.scores, error_types)
        return scored

    async def numbers(
        self, http: Request, reward: Reward, samples: Sequence[Sample]
    ) -> tuple[scoring.ScoringResult, list[float]]:
        """For a protocol that has no null: a bad item gets the reward's failure score, or fails the request."""
        on_error = None if scoring.has_failure_score(reward) else "fail"
        asked = ScoreOptions.model_validate({"on_error": on_error, "details": False, "normalize": "none"})
        scored = await self.score(http, reward, samples, asked)
        for index, item in enumerate(scored.results.items):
            if isinstance(item, ItemError) and scored.scores[index] is None:
                raise item.at(index)
        return scored, [score for score in scored.scores if score is not None]

    def policy(self, reward: Reward) -> Policy:
        """If none was named, text is understood only in the reward model's own template, or in none."""
        return self._policy or self.own_template(reward)

    def own_template(self, reward: Reward) -> Policy:
        renderer = getattr(reward, "renderer", None)
        if renderer is None:
            return Policy(None, assumed=True)
        if renderer not in self._assumed:
            self._assumed[renderer] = Policy(renderer.tokenizer, assumed=True)
        return self._assumed[renderer]


def with_policy(config: Config) -> tuple[Config, Policy | None]:
    """The policy that it names, if any. A template that opens <think> counts as the flag that says so."""
    if not config.server.policy_tokenizer:
        return config, None
    policy = load_policy(config.server.policy_tokenizer)
    if policy.opens_think and config.flags.think_opened is None:
        flags = config.flags.model_copy(update={"think_opened": True})
        config = config.model_copy(update={"flags": flags})
    return config, policy
