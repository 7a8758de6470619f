"""How a request is turned down."""

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from dtf import __version__
from dtf.log import get_logger
from dtf.pool.trees import explain

log = get_logger()


class Refusal(HTTPException):
    """Its text reaches the user as it is."""


def answer_errors(app: FastAPI, *of_the_disk: type[Exception]) -> None:
    for kind in (HTTPException, RequestValidationError, OSError, *of_the_disk):
        app.add_exception_handler(kind, _refuse)


async def _refuse(request: Request, error: Exception) -> JSONResponse:
    headers = None
    if isinstance(error, Refusal):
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
