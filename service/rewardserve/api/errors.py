"""Every failure, ours or the framework's, in its route's error shape and with the status that clients act on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from rewardserve import errors
from rewardserve.api.replies import error_of, respond
from rewardserve.errors import InvalidRequest, RewardserveError, TooLarge, describe
from rewardserve.wire import Error, ErrorReply

# Overload is 503 and not 429, since verl gives up on any 4xx.
_STATUS = {
    errors.Unauthorized: 401,
    errors.UnknownModel: 404,
    errors.Stalled: 408,
    errors.OtherWeights: 409,
    errors.TooLarge: 413,
    errors.ItemError: 422,
    errors.InvalidRequest: 422,
    errors.SetupError: 422,
    errors.Overloaded: 503,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 503: {"Retry-After": "1"}}
_MEANINGS = {
    401: "The API key is missing or wrong.",
    404: "No such model.",
    408: "The body stopped arriving.",
    409: "The reward's fingerprint is not the expected one.",
    413: "The request is too large.",
    422: "The request is malformed, or an item cannot be scored.",
    503: "Overloaded. Try again after `Retry-After` seconds.",
}
_MOST_PROBLEMS_SHOWN = 5


@dataclass(frozen=True)
class ErrorShape:
    """How a protocol words an error. A foreign route enters its own in `app.state.error_shapes`."""

    schema: type
    body: Callable[[Error, int], object]
    """Makes the reply's body, from the error and the protocol's status."""
    statuses: Mapping[int, int] = field(default_factory=dict)
    """Maps our HTTP statuses to the protocol's, where they differ."""


_OURS = ErrorShape(ErrorReply, lambda error, _: ErrorReply(error=error))


def documented(shape: ErrorShape = _OURS) -> dict[int | str, dict[str, Any]]:
    # Our statuses stay listed, or FastAPI would describe a 422 of its own.
    meanings = _MEANINGS | {theirs: _MEANINGS[ours] for ours, theirs in shape.statuses.items()}
    return {status: {"model": shape.schema, "description": meaning} for status, meaning in meanings.items()}


def error_response(http: Request, error: RewardserveError) -> Response:
    http.state.error = error.type
    path = getattr(http.state, "answered_as", http.scope["path"])
    return plain_error_response(error, http.app.state.error_shapes.get(path, _OURS))


def plain_error_response(error: RewardserveError, shape: ErrorShape = _OURS) -> Response:
    our_status = _status_of(error)
    status = shape.statuses.get(our_status, our_status)
    body = shape.body(error_of(error), status)
    return respond(body, status, _HEADERS.get(our_status))


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(RewardserveError)
    async def ours(http: Request, error: RewardserveError) -> Response:
        return error_response(http, error)

    @app.exception_handler(RequestValidationError)
    async def malformed(http: Request, error: RequestValidationError) -> Response:
        return error_response(http, _explain(error))

    @app.exception_handler(HTTPException)
    async def framework(http: Request, error: HTTPException) -> Response:
        if error.status_code == 400:  # Bytes that are not UTF-8, or nesting too deep to parse.
            return error_response(http, InvalidRequest(f"the body is not valid JSON: {error.__cause__}"))
        request_line = f"{http.method} {http.scope['path']!a:.100}"
        refusal = InvalidRequest(f"{request_line}: {error.detail}; /docs lists the routes")
        body = ErrorReply(error=error_of(refusal))
        return respond(body, error.status_code, dict(error.headers or {}))


def _status_of(error: RewardserveError) -> int:
    for kind, status in _STATUS.items():
        if isinstance(error, kind):
            return status
    return 500


def _explain(error: RequestValidationError) -> RewardserveError:
    # FastAPI starts each location with "body", which tells the caller nothing.
    problems = [{**problem, "loc": problem["loc"][1:]} for problem in error.errors()[:_MOST_PROBLEMS_SHOWN]]
    first = problems[0]
    if first["type"] == "json_invalid":
        return InvalidRequest(f"the body is not valid JSON: {first['ctx']['error']} at character {first['loc'][0]}")
    if not isinstance(error.body, dict):
        return InvalidRequest("the body must be a JSON object, sent with Content-Type: application/json")
    message = describe(problems)
    if any(problem["type"] == "extra_forbidden" for problem in problems):
        message += "; /docs lists the fields"
    if first["type"] == "too_long":
        return TooLarge(message)
    return InvalidRequest(message)
