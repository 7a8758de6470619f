"""The server behind `dtf dashboard`: the routes that the pages call, answered from a folder of runs."""

import logging
import secrets
from pathlib import Path
from typing import Annotated, Any

import uvicorn
from anyio.to_thread import run_sync
from fastapi import APIRouter, Depends, FastAPI, Header, Query

from dtf.dashboard import web
from dtf.dashboard.curves import CurveQueryParams, Curves, read_curves
from dtf.dashboard.downloads import DownloadRequest, Downloads, Listing, Ticket, list_files
from dtf.dashboard.folder import RunInfo, RunsFolder, SweepInfo
from dtf.dashboard.protocol import Identity, LogPage, Ordering
from dtf.dashboard.weights import weights_in
from dtf.log import get_logger
from dtf.rpc.http_messages import API
from dtf.rpc.http_server import ApiError, add_error_handlers, listen

Number = Annotated[int, Query(ge=0, le=1 << 53)]

log = get_logger()


def serve(root: Path, port: int) -> None:
    """Serve the runs under `root` on loopback. All users of a login node reach that, so it takes a token too."""
    token = secrets.token_urlsafe(24)
    app = _make_app(folder := RunsFolder(root), token)
    with listen("127.0.0.1", port) as listener:
        log.info("The runs in %s are at this address until Ctrl-C. Whoever has it can read them.", folder.root)
        if not folder.root.is_dir():
            log.warning("That folder does not exist yet. Its runs will appear once it does.")
        print(f"http://127.0.0.1:{listener.getsockname()[1]}/#token={token}", flush=True)
        quiet: dict[str, Any] = {"log_config": None, "log_level": logging.ERROR, "access_log": False}
        uvicorn.Server(uvicorn.Config(app, ws="none", timeout_graceful_shutdown=1, **quiet)).run([listener])


def _make_app(folder: RunsFolder, token: str) -> FastAPI:
    async def check_token(authorization: Annotated[str, Header()] = "") -> None:
        if not secrets.compare_digest(authorization.encode(), f"Bearer {token}".encode()):
            raise ApiError(401, "Open the whole address that `dtf dashboard` printed. It is new at each start.")

    router, downloads = APIRouter(prefix=API, dependencies=[Depends(check_token)]), Downloads()

    @router.get("/me")
    def identify() -> Identity:
        return Identity(role="local", room=None, name=folder.root.name.encode(errors="replace").decode())

    @router.get("/jobs")
    def list_runs(
        search: str = "", sort: Ordering = "submitted", descending: bool = True, offset: Number = 0, limit: Number = 20
    ) -> list[RunInfo]:
        def key(run: RunInfo) -> Any:
            kind, _, name = sort.partition(":")
            derived = {"metric": run.metrics.get(name), "setting": run.settings.get(name)}
            value = (derived | {"duration": run.took_s, "name": run.name.lower()}).get(kind, getattr(run, kind, None))
            return None if value is None else (isinstance(value, str), value)  # A setting may mix numbers and text.

        runs = [run.describe() for run in folder.runs()]
        for word in search.lower().split():
            runs = [run for run in runs if word in _searched(run)]
        ordered = sorted((run for run in runs if key(run) is not None), key=key, reverse=descending)
        return [*ordered, *(run for run in runs if key(run) is None)][offset:][:limit]

    @router.get("/jobs/{run_id}")
    def get_run(run_id: str) -> RunInfo:
        return folder.find(run_id).describe()

    @router.get("/jobs/{run_id}/curves")
    def get_curves(run_id: str, query: CurveQueryParams) -> Curves:
        return read_curves(folder.find(run_id).table(), query, [], "")

    @router.get("/jobs/{run_id}/logs")
    def get_logs(run_id: str, source: str = "", after: Number = 0, tail: bool = False) -> LogPage:
        return folder.find(run_id).log(source, after, tail=tail)

    @router.get("/jobs/{run_id}/files")
    def get_files(run_id: str) -> Listing:
        return list_files(folder.find(run_id).files())

    @router.post("/jobs/{run_id}/downloads")
    async def offer_download(run_id: str, choice: DownloadRequest) -> Ticket:
        run = await run_sync(folder.find, run_id)
        return downloads.offer(run.path.name, await run_sync(run.files), choice)

    @router.post("/jobs/{run_id}/weights")
    async def offer_weights(run_id: str) -> Ticket:
        run = await run_sync(folder.find, run_id)
        if (newest := list_files(await run_sync(run.files)).checkpoint) is None:
            raise ApiError(404, "This run has no checkpoint.")
        name, weights = f"model-step-{newest.step}.safetensors", await run_sync(weights_in, run.path / newest.path)
        return downloads.offer(name, {name: weights}, DownloadRequest(path=name))

    @router.get("/sweeps")
    def list_sweeps() -> list[SweepInfo]:
        return [*folder.find_sweeps()][::-1]

    @router.get("/sweeps/{sweep_id}")
    def get_sweep(sweep_id: str) -> SweepInfo:
        if (sweep := next(folder.find_sweeps(sweep_id), None)) is None:
            raise ApiError(404, f"There is no such sweep in {folder.root}. It may have been renamed or deleted.")
        return sweep

    app = FastAPI(openapi_url=None)
    for routes in (router, downloads.router, web.pages(is_local=True)):
        app.include_router(routes)
    add_error_handlers(app)
    return app


def _searched(run: RunInfo) -> str:
    conditions = {"diverged": run.has_diverged, "stalled": run.stalled_s, "restarted": run.restarts}
    return " ".join([run.name, run.state, *(word for word, holds in conditions.items() if holds)]).lower()
