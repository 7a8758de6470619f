"""The server as an ASGI application."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI
from sqlalchemy.exc import OperationalError

from dtf import __version__
from dtf.pool.dashboard import web
from dtf.pool.dashboard.downloads import Downloads
from dtf.pool.refusal import answer_errors
from dtf.pool.server import guard, upkeep
from dtf.pool.server.core import Core
from dtf.pool.server.routes import admin, files, jobs, links, members, results, rounds, tasks, workers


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
    app.state.core, app.state.downloads = core, Downloads()
    app.state.members, app.state.strangers = guard.Rates(*guard.MEMBER_RATE), guard.Rates(*guard.STRANGER_RATE)
    of_workers = rounds.router, rounds.uploads, workers.router, tasks.router, links.router
    of_people = jobs.router, results.router, workers.listing, members.router, admin.router
    for router in (*of_workers, files.router, *of_people, app.state.downloads.router, web.pages()):
        app.include_router(router)
    answer_errors(app, OperationalError)

    @app.get("/health", tags=["anyone"])
    async def health() -> dict[str, str]:
        return {"status": "ok", "version": __version__}

    return app
