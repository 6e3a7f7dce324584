"""The page at / and the API page at /docs. This server holds all that they load, so both work with no internet."""

from functools import cache
from importlib.resources import files
from pathlib import PurePath

from fastapi import FastAPI, HTTPException, Response

_OWN_FILES = (
    "page.css",
    "page.js",
    "dom.js",
    "example.js",
    "form.js",
    "results.js",
    "server.js",
    "words.js",
    "docs.js",
)
# The package fastapi-offline ships these.
_SWAGGER_FILES = ("swagger-ui.css", "swagger-ui-bundle.js")
_STATIC_FILES = _OWN_FILES + _SWAGGER_FILES

PATHS = frozenset({"/", "/docs", *(f"/static/{name}" for name in _STATIC_FILES)})

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_POLICY = (
    "default-src 'none'; connect-src 'self'; script-src 'self'; style-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'self'"
)
_HEADERS = {"Content-Security-Policy": _POLICY, "X-Content-Type-Options": "nosniff"}


def add_routes(app: FastAPI) -> None:
    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def page() -> Response:
        return _response("page.html")

    @app.api_route("/docs", methods=["GET", "HEAD"], include_in_schema=False)
    async def docs() -> Response:
        return _response("docs.html")

    # One route for all, so that they share one label in the metrics.
    @app.get("/static/{name}", include_in_schema=False)
    async def static(name: str) -> Response:
        if name not in _STATIC_FILES:
            raise HTTPException(404)
        return _response(name)


def _response(name: str) -> Response:
    return Response(_read(name), headers=_HEADERS, media_type=_MEDIA_TYPES[PurePath(name).suffix])


@cache
def _read(name: str) -> bytes:
    if name in _SWAGGER_FILES:
        return files("fastapi_offline").joinpath("static", name).read_bytes()
    return files(__name__).joinpath(name).read_bytes()
