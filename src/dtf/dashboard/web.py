"""Serves the dashboard's static files, and Plotly's script from its Python package."""

import gzip
import hashlib
import importlib.util
import json
from functools import cache
from pathlib import Path

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # Plotly styles its charts inline. No style can fetch anything from elsewhere, though.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
    "Vary": "Accept-Encoding",
}


def pages(*, is_local: bool = False) -> APIRouter:
    """The routes for `/` and `/static/`. `is_local` is for `dtf dashboard`, whose sign-in page differs."""
    # Importing plotly would take a second, and only this one file is of use.
    if (plotly := importlib.util.find_spec("plotly")) is None or plotly.origin is None:
        raise ModuleNotFoundError(name="plotly")
    paths = {path.name: path for path in Path(__file__).with_name("static").iterdir() if path.suffix in _TYPES}
    paths["plotly.js"] = Path(plotly.origin).with_name("package_data") / "plotly.min.js"
    router = APIRouter(include_in_schema=False)

    @router.get("/")
    def index(request: Request) -> Response:
        return file(request, "index.html")

    @router.get("/static/server.js")
    def describe_server() -> Response:
        return Response(f"export const isLocal = {json.dumps(is_local)};", headers=_HEADERS, media_type=_TYPES[".js"])

    @router.get("/static/{name}")
    def file(request: Request, name: str) -> Response:
        if (path := paths.get(name)) is None:
            raise HTTPException(404)
        packed, tag = _packed(path)
        headers, kind = {**_HEADERS, "ETag": tag}, _TYPES[path.suffix]
        if request.headers.get("If-None-Match") == tag:
            return Response(status_code=304, headers=headers)
        if "gzip" in request.headers.get("Accept-Encoding", ""):
            return Response(packed, headers={**headers, "Content-Encoding": "gzip"}, media_type=kind)
        return Response(path.read_bytes(), headers=headers, media_type=kind)

    return router


@cache
def _packed(path: Path) -> tuple[bytes, str]:
    data = path.read_bytes()
    return gzip.compress(data, 3), f'W/"{hashlib.sha256(data).hexdigest()[:16]}"'
