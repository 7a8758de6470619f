"""The server as an ASGI application."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from sqlalchemy.exc import OperationalError
from starlette.exceptions import HTTPException

from dtf import __version__
from dtf.log import get_logger
from dtf.pool.server import guard, upkeep
from dtf.pool.server.core import Core
from dtf.pool.server.refusal import Refusal
from dtf.pool.server.routes import admin, files, jobs, rounds, tasks, workers
from dtf.pool.trees import explain

log = get_logger()


def make_app(core: Core) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        chores = [asyncio.create_task(core.dispatch()), asyncio.create_task(upkeep.keep_collecting(core))]
        yield
        for chore in chores:
            chore.cancel()

    # FastAPI's own pages load their scripts from another host.
    app = FastAPI(title="dtf pool", version=__version__, lifespan=lifespan, docs_url=None, redoc_url=None)
    app.router.redirect_slashes = False
    app.state.core = core
    app.state.members, app.state.strangers = guard.Rates(*guard.MEMBER_RATE), guard.Rates(*guard.STRANGER_RATE)
    of_workers = rounds.router, rounds.uploads, workers.router, tasks.router
    for router in (*of_workers, files.router, jobs.router, workers.listing, admin.router):
        app.include_router(router)
    for kind in (HTTPException, RequestValidationError, OperationalError, OSError):
        app.add_exception_handler(kind, _refuse)

    @app.get("/health", tags=["anyone"])
    async def health() -> dict[str, str]:
        return {"status": "ok", "version": __version__}

    return app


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
        log.error("%s could not be stored: %s. Is the disk full?", request.url.path, cause)
        status, text = 503, f"The server cannot use its disk: {cause}."
    return JSONResponse({"error": text.encode(errors="replace").decode()}, status, headers)
