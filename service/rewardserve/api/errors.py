"""Every failure, ours or the framework's, in its route's error shape and with the status that clients act on."""

from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from rewardserve import errors
from rewardserve.api.replies import error_of, respond
from rewardserve.errors import InvalidRequest, RewardserveError, TooLarge, describe
from rewardserve.wire import Error, ErrorReply

ErrorShape = Callable[[Error, int], tuple[object, int]]
"""A foreign protocol's body and status for ours. A route enters its own in `app.state.error_shapes`."""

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


def documented(body: type = ErrorReply, invalid: int = 422) -> dict[int | str, dict[str, Any]]:
    meanings = _MEANINGS | {invalid: _MEANINGS[422]}
    return {status: {"model": body, "description": meaning} for status, meaning in meanings.items()}


def error_response(http: Request, error: RewardserveError) -> Response:
    http.state.error = error.type
    return plain_error_response(error, http.app.state.error_shapes.get(http.scope["path"]))


def plain_error_response(error: RewardserveError, shape: ErrorShape | None = None) -> Response:
    status = next((status for kind, status in _STATUS.items() if isinstance(error, kind)), 500)
    body: object = ErrorReply(error=error_of(error))
    if shape:
        body, status = shape(error_of(error), status)
    return respond(body, status, _HEADERS.get(status))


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
        asked = f"{http.method} {http.scope['path']!a:.100}"
        body = ErrorReply(error=error_of(InvalidRequest(f"{asked}: {error.detail}; /docs lists the routes")))
        return respond(body, error.status_code, dict(error.headers or {}))


def _explain(error: RequestValidationError) -> RewardserveError:
    problems = [{**problem, "loc": problem["loc"][1:]} for problem in error.errors()[:5]]
    first = problems[0]
    if first["type"] == "json_invalid":
        return InvalidRequest(f"the body is not valid JSON: {first['ctx']['error']} at character {first['loc'][0]}")
    if not isinstance(error.body, dict):
        return InvalidRequest("the body must be a JSON object, sent with Content-Type: application/json")
    advice = "; /docs lists the fields" if any(each["type"] == "extra_forbidden" for each in problems) else ""
    return (TooLarge if first["type"] == "too_long" else InvalidRequest)(describe(problems) + advice)
