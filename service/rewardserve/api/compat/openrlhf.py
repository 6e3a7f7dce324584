"""OpenRLHF's remote reward model."""

import asyncio
from typing import Annotated, Any, Self, TypedDict

from fastapi import FastAPI, Request, Response
from pydantic import model_validator

from rewardserve.api.compat._shared import Bounded, Foreign, located, rendered_samples
from rewardserve.api.errors import documented
from rewardserve.api.replies import respond
from rewardserve.api.service import Service
from rewardserve.data.item import Json
from rewardserve.data.sample import Sample


class GetReward(Foreign):
    query: Annotated[list[str], Bounded]
    """Each prompt with its response, in the policy's chat template."""
    prompts: Annotated[list[str], Bounded] | None = None
    labels: Annotated[list[Json], Bounded] | None = None

    @model_validator(mode="after")
    def _check_aligned(self) -> Self:
        if any(column and len(column) != len(self.query) for column in (self.prompts, self.labels)):
            raise ValueError("query, prompts and labels must be of one length")
        return self


class Rewards(TypedDict):
    """There is no `extra_logs`, since no one shape of it suits every version of the client."""

    rewards: list[float]
    scores: list[float]


def add_routes(app: FastAPI, service: Service) -> None:
    @app.post("/get_reward", response_model=Rewards, responses=documented(), tags=["compatibility"])
    async def openrlhf(body: GetReward, http: Request) -> Response:
        """For OpenRLHF's `--reward.remote_url`."""
        reward = service.find_for(http)
        policy = service.policy(reward)

        def sample(query: str, prompt: str | None, label: Any) -> Sample:
            reference = None if label == "" else label
            if prompt is not None:
                return policy.sample(prompt, policy.response_in(query, prompt), reference)
            whole = policy.whole(query, reference, as_turns=reward.kind != "prm")
            return whole or rendered_samples(service, reward, query)[0]

        missing = [None] * len(body.query)
        prompts = body.prompts or missing
        labels = body.labels or missing
        samples = await asyncio.to_thread(located, sample, body.query, prompts, labels)
        _, scores = await service.numbers(http, reward, samples)
        return respond(Rewards(rewards=scores, scores=scores))
