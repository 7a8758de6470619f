"""What the pool's server and the dashboard's server share: the listening socket, and error responses."""

import errno
import os
import socket

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from dtf import __version__
from dtf.errors import UsageError
from dtf.log import get_logger
from dtf.rpc.http_messages import explain

log = get_logger()


class ApiError(HTTPException):
    """Raised by a route to answer with an HTTP error. Its text reaches the user unchanged."""


def add_error_handlers(app: FastAPI, *disk_errors: type[Exception]) -> None:
    """Make `app` answer errors with a `Problem`. An OSError or one of `disk_errors` becomes a 503."""
    for kind in (HTTPException, RequestValidationError, OSError, *disk_errors):
        app.add_exception_handler(kind, _error_response)


async def _error_response(request: Request, error: Exception) -> JSONResponse:
    headers = None
    if isinstance(error, ApiError):
        status, text, headers = error.status_code, error.detail, error.headers
    elif isinstance(error, HTTPException):
        status, headers = error.status_code, error.headers
        text = f"{error.detail}. This is dtf {__version__}, whose routes are in /openapi.json."
    elif isinstance(error, RequestValidationError):
        status, text = 422, f"The request is refused: {explain(error.errors())}."
    else:
        cause = getattr(error, "orig", None) or getattr(error, "strerror", None)
        log.error("%s could not use the disk: %s. Is it full?", request.url.path, cause)
        status, text = 503, f"The server cannot use its disk: {cause}."
    return JSONResponse({"error": text.encode(errors="replace").decode()}, status, headers)


def listen(host: str, port: int) -> socket.socket:
    """Open a listening TCP socket, or raise a UsageError that names the flag to change."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except OSError as error:
        fix = "Choose another --port." if error.errno in (errno.EADDRINUSE, errno.EACCES) else "Check --host."
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise UsageError(f"Cannot listen on {host}, port {port}: {cause}. {fix}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Its connections inherit this.
    return listener
