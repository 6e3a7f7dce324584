"""One call's items as requests of bounded size, and their replies as one result."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import orjson

from rewardserve.advantages import advantages
from rewardserve.client.results import Result, ServerError
from rewardserve.client.transport import Transport, Unavailable
from rewardserve.concurrency import together
from rewardserve.failure_log import FailureLog
from rewardserve.wire import Error, ScoreReply, Usage

Item = Mapping[str, Any]

_REQUEST_CHARACTERS = 2_000_000
_TRIES_ACROSS_SWAPS = 5
# One for the process: an adapter's caller sees only numbers, and may make many clients.
_failures = FailureLog(logging.getLogger(__name__))


async def ask(transport: Transport, route: str, body: object = None, method: str = "POST") -> Any:
    status, data = await transport.call(route, body, method)
    try:
        reply = orjson.loads(data)
        if status == 200:
            return reply
        refusal = ServerError(status, reply["error"])
    except (ValueError, LookupError, TypeError):
        refusal = ServerError(status, Error(type="foreign", message=f"{transport.url} is no rewardserve"))
    raise refusal


async def score(transport: Transport, items: Sequence[Item], options: dict[str, Any], request_items: int) -> Result:
    places, total = [], 0
    for item in items:
        count = len(item["completions"]) if item.get("completions") is not None else 1
        places.append(range(total, total + count))
        total += count
    parts = list(_split(items, places, request_items)) or [[]]
    numbered = [[index for n in part for index in places[n]] for part in parts]

    async def send(part: list[int], indices: list[int]) -> ScoreReply:
        try:
            reply: ScoreReply = await ask(transport, "/score", {"items": [items[n] for n in part], **options})
        except ServerError as error:
            raise ServerError(error.status, _renumbered(error.args[1], indices)) from None
        return reply

    for _ in range(_TRIES_ACROSS_SWAPS):
        replies = await together(map(send, parts, numbered))
        if len({reply["fingerprint"] for reply in replies}) == 1:  # Or else the weights changed half-way.
            result = _merged(replies, numbered, total)
            if result.errors:
                _failures.add(result.model, result.scores, {error["index"]: error["type"] for error in result.errors})
            return result
    raise Unavailable("the server's weights keep changing, or its replicas have different ones")


def _split(items: Sequence[Item], places: list[range], most: int) -> Iterator[list[int]]:
    """A prompt's items stay together, wherever they stand: advantages and pairwise judges need them all."""
    groups = defaultdict(list)
    for n, item in enumerate(items):
        groups[_text_beside_replies(item.get("prompt"))].append(n)
    part: list[int] = []
    count = size = 0
    for group in groups.values():
        group_count = sum(len(places[n]) for n in group)
        group_size = sum(len(repr(items[n])) for n in group)
        if part and (count + group_count > most or size + group_size > _REQUEST_CHARACTERS):
            yield sorted(part)
            part = []
            count = size = 0
        part += group
        count += group_count
        size += group_size
    if part:
        yield sorted(part)


def _text_beside_replies(prompt: Any) -> str:
    """Coarser than the server's `prompt_key`, which alone says what one prompt is, so it never divides a group.

    An assistant's turns are left out, since its reasoning and calls have several spellings.
    """
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, Mapping):
        if prompt.get("role") == "assistant":
            return ""
        return _text_beside_replies(prompt.get("content")) + _text_beside_replies(prompt.get("text"))
    if isinstance(prompt, Iterable):
        return "".join(map(_text_beside_replies, prompt))
    return ""


def _renumbered(error: Error, indices: list[int]) -> Error:
    if "index" not in error:
        return error
    index = indices[error["index"]]
    message = error["message"].replace(f"item {error['index']}:", f"item {index}:", 1)
    return Error(type=error["type"], message=message, index=index)


def _merged(replies: list[ScoreReply], parts: list[list[int]], total: int) -> Result:
    first = replies[0]
    lists: dict[str, list[Any]] = {
        name: [None] * total for name in ("scores", "advantages", "details") if name in first
    }
    errors = []
    for reply, indices in zip(replies, parts, strict=True):
        for detail in reply.get("details", []):
            if "error" in detail:
                detail["error"] = _renumbered(detail["error"], indices)
        errors += [_renumbered(error, indices) for error in reply.get("errors", [])]
        for name, merged in lists.items():
            for index, value in zip(indices, reply[name], strict=True):  # type: ignore[literal-required]
                merged[index] = value
    if first.get("normalize") == "batch" and len(replies) > 1:
        lists["advantages"] = advantages(lists["scores"])
    usage = Usage(
        input_tokens=sum(reply["usage"]["input_tokens"] for reply in replies),
        computed_tokens=sum(reply["usage"]["computed_tokens"] for reply in replies),
    )
    errors.sort(key=lambda error: error["index"])
    return Result(first["model"], first["kind"], first["fingerprint"], usage, errors=errors, **lists)
