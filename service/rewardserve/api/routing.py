"""Routes that skip FastAPI's general machinery for the usual, well-formed request."""

import json
from collections.abc import Callable, Coroutine
from typing import Any, get_type_hints

from fastapi import Request, Response
from fastapi.routing import APIRoute


class DirectRoute(APIRoute):
    """An endpoint of only `body` and `http` needs no dependencies solved. FastAPI still explains what is malformed."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        general, hints = super().get_route_handler(), get_type_hints(self.endpoint)
        if list(hints) != ["body", "http", "return"] or hints["return"] is not Response:
            return general

        async def direct(http: Request) -> Response:
            if http.headers.get("content-type") != "application/json":
                return await general(http)
            try:
                body = hints["body"].model_validate(json.loads(await http.body()))
            except (ValueError, RecursionError):
                return await general(http)
            response: Response = await self.endpoint(body, http)
            return response

        return direct
