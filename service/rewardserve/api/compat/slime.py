"""slime's remote reward model."""

from dataclasses import replace

from fastapi import FastAPI, Request, Response

from rewardserve.api.compat._shared import Foreign
from rewardserve.api.errors import documented
from rewardserve.api.replies import respond
from rewardserve.api.service import Service
from rewardserve.data.item import Json
from rewardserve.data.sample import Prompt


class Rollout(Foreign):
    prompt: Prompt
    """Text in the policy's chat template, plain text, or messages."""
    response: str
    label: Json = None
    metadata: Json = None
    """slime's own client does not send it. A custom reward function can."""


def add_routes(app: FastAPI, service: Service) -> None:
    @app.post("/slime", response_model=float, responses=documented(), tags=["compatibility"])
    async def slime(body: Rollout, http: Request) -> Response:
        """For slime's `--rm-url`. The reply is a bare number."""
        reward = service.find_for(http)
        sample = service.policy(reward).sample(body.prompt, body.response, body.label)
        sample = replace(sample, metadata=body.metadata)
        _, [score] = await service.numbers(http, reward, [sample])
        return respond(score)
