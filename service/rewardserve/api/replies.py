"""Results, in the shapes of `rewardserve.wire`."""

from typing import TYPE_CHECKING, Any

import orjson
from fastapi import Response

from rewardserve.config import RewardDefaults
from rewardserve.errors import ItemError, RewardserveError
from rewardserve.rewards.protocol import ItemScore, Reward
from rewardserve.rewards.scoring import ScoringResult
from rewardserve.wire import Detail, Error, ErrorReply, RenderedItem, ScoreReply, Usage

if TYPE_CHECKING:
    from rewardserve.model.rendered import Rendered


def respond(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY), status, headers, "application/json")


def error_of(error: RewardserveError) -> Error:
    # A message may quote the very text that is not valid Unicode.
    body = Error(type=error.type, message=str(error).encode(errors="backslashreplace").decode())
    if error.index is not None:
        body["index"] = error.index
    return body


def model_info(reward: Reward, default: str | None) -> dict[str, Any]:
    description = reward.describe()
    shown_settings = {*RewardDefaults.model_fields, "mean", "std", "clip"}
    configured = reward.settings.model_dump(include=shown_settings, exclude_defaults=True)
    return {
        "name": reward.name,
        "default": reward.name == default,
        "kind": reward.kind,
        "fingerprint": reward.fingerprint,
        **description,
        "defaults": description.get("defaults", {}) | configured,
    }


def score_reply(scored: ScoringResult) -> ScoreReply:
    reward = scored.reward
    results = scored.results
    usage = Usage(input_tokens=results.input_tokens, computed_tokens=results.computed_tokens)
    reply = ScoreReply(
        model=reward.name, kind=reward.kind, fingerprint=reward.fingerprint, scores=scored.scores, usage=usage
    )
    if scored.advantages is not None:
        reply["advantages"] = scored.advantages
        reply["normalize"] = "group" if scored.options.normalize == "group" else "batch"
    if scored.options.details is not False:
        reply["details"] = [_detail(result, index) for index, result in enumerate(results.items)]
    errors = [error_of(item.at(index)) for index, item in enumerate(results.items) if isinstance(item, ItemError)]
    if errors:
        reply["errors"] = errors
    return reply


def rendered_item(item: "Rendered | ItemError", index: int) -> RenderedItem | ErrorReply:
    if isinstance(item, ItemError):
        return ErrorReply(error=error_of(item.at(index)))
    shown = RenderedItem(
        text=item.text,
        token_ids=item.ids.tolist(),
        positions=item.positions.tolist(),
        truncated=item.truncated,
    )
    if item.type_ids is not None:
        shown["token_type_ids"] = item.type_ids.tolist()
    return shown


def _detail(result: ItemScore | ItemError, index: int) -> Any:
    if isinstance(result, ItemError):
        return Detail(truncated=False, error=error_of(result.at(index)))
    detail = {"truncated": result.truncated, **result.detail}
    if result.flag:
        detail["flag"] = result.flag
    return detail
