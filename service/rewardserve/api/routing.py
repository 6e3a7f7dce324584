"""Routes that skip FastAPI's general machinery for the usual request, and paths that several protocols share."""

import json
from collections.abc import Callable, Coroutine, Set
from typing import Any, get_type_hints

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel

Claims = Callable[[Set[str]], bool]
"""Whether a body with these fields belongs to a protocol.

To answer on another route's path, a protocol adds this test and its own route to `app.state.guests[path]`.
"""


class DirectRoute(APIRoute):
    """An endpoint of only `body` and `http` needs no dependencies solved. FastAPI still explains what is malformed."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        self._general = super().get_route_handler()
        hints = get_type_hints(self.endpoint)
        if list(hints) != ["body", "http", "return"] or hints["return"] is not Response:
            return self._general
        self._body_type: type[BaseModel] = hints["body"]
        return self._direct

    async def _direct(self, http: Request) -> Response:
        route, body = self._read(http, await http.body())
        if body is None:
            return await route._general(http)
        response: Response = await route.endpoint(body, http)
        return response

    def _read(self, http: Request, sent: bytes) -> tuple["DirectRoute", BaseModel | None]:
        """The route that the body is for, and the body if it is well formed."""
        route = self
        media_type = http.headers.get("content-type", "").partition(";")[0]
        if media_type != "application/json":
            return route, None
        try:
            fields = json.loads(sent)
            if isinstance(fields, dict):
                present = {name for name, value in fields.items() if value is not None}
                route = self._route_for(http, present)
            return route, route._body_type.model_validate(fields)
        except (ValueError, RecursionError):
            return route, None

    def _route_for(self, http: Request, fields: Set[str]) -> "DirectRoute":
        """A body that two protocols claim stays here, to be refused."""
        guests: list[DirectRoute] = [route for claims, route in http.app.state.guests[self.path] if claims(fields)]
        if len(guests) != 1:
            return self
        http.state.answered_as = guests[0].path
        return guests[0]
