"""`dtf server`: where it listens, with what protection, and the application that it serves."""

import asyncio
import gc
import logging
import signal
import socket
from asyncio import sslproto
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import uvicorn
from anyio.to_thread import run_sync
from fastapi import FastAPI
from sqlalchemy.exc import OperationalError

from dtf import __version__
from dtf.cluster import network
from dtf.dashboard import web
from dtf.dashboard.downloads import Downloads
from dtf.errors import UsageError
from dtf.log import get_logger
from dtf.pool.connection import parse_server
from dtf.pool.data_dir import ADDRESS, ADMIN_TOKEN, lock_data_dir
from dtf.pool.server import access, accounts, maintenance, tls
from dtf.pool.server.local_workers import local_workers
from dtf.pool.server.registry import MOST_WORKERS
from dtf.pool.server.routes import admin, files, jobs, members, rounds, tasks, workers
from dtf.pool.server.state import ServerState, Settings
from dtf.rpc.connection import allow_connections
from dtf.rpc.http_server import add_error_handlers, listen

log = get_logger()


@dataclass(frozen=True)
class ListenConfig:
    """Where the server listens, how members reach it, and who provides TLS."""

    host: str
    port: int
    public_url: str | None = None
    certificate: Path | None = None
    key: Path | None = None
    is_behind_proxy: bool = False

    def __post_init__(self) -> None:
        url = self.public_url and parse_server(self.public_url)
        if self.key and not self.certificate:
            raise UsageError("--key needs --cert.")
        if self.is_behind_proxy and (self.certificate or not url or url.scheme != "https"):
            raise UsageError(
                "--behind-proxy leaves TLS to the proxy. Give its https:// as --public-url, and no --cert."
            )

    @property
    def has_tls(self) -> bool:
        """Whether the server speaks TLS. It does behind a tunnel, which ends on loopback but crosses the internet."""
        is_tunnelled = self.public_url is not None and parse_server(self.public_url).scheme == "https"
        return not self.is_behind_proxy and bool(self.certificate or is_tunnelled or not network.is_loopback(self.host))

    def url(self, host: str, port: int) -> str:
        """The server's URL at that host and port."""
        return f"{'https' if self.has_tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def serve(
    listen_config: ListenConfig, data_dir: Path, *, reset_admin: bool, with_workers: int, isolation: str, **limits: Any
) -> None:
    """Run the server, and `with_workers` local workers, until SIGINT or SIGTERM. `limits` are those in `Settings`."""
    with ExitStack() as stack:
        stack.enter_context(lock_data_dir(data_dir, "server", "uvicorn.error"))
        certificate = listen_config.certificate or tls.own_certificate(data_dir)
        fingerprint = tls.fingerprint(certificate, listen_config.key)
        listener = stack.enter_context(listen(listen_config.host, listen_config.port))
        port, is_everywhere = listener.getsockname()[1], listen_config.host in ("0.0.0.0", "::")
        local_url = listen_config.url("127.0.0.1" if is_everywhere else listen_config.host, port)
        remote_url = listen_config.url(network.own_addresses({})[0], port) if is_everywhere else local_url
        url = str(parse_server(listen_config.public_url)) if listen_config.public_url else remote_url
        server = ServerState(Settings(data_dir, url, fingerprint, **limits))
        stack.callback(server.engine.dispose)
        accounts.write_admin_token(server, reset=reset_admin)
        (data_dir / ADDRESS).write_text(f"{local_url}\n")
        allow_connections(8 * MOST_WORKERS)
        config = uvicorn.Config(
            make_app(server),
            http="h11",  # It bounds the size of a request's headers.
            ws="none",
            log_config=None,
            log_level=logging.ERROR,
            access_log=False,
            server_header=False,
            proxy_headers=listen_config.is_behind_proxy,
            timeout_keep_alive=60,
            timeout_graceful_shutdown=2,
            ssl_certfile=certificate if listen_config.has_tls else None,
            ssl_keyfile=listen_config.key,
        )
        where = local_url if url == local_url else f"{local_url}, and for members {url}"
        log.info("The pool is at %s, with its dashboard. Its admin token is in %s.", where, data_dir / ADMIN_TOKEN)
        running_workers = stack.enter_context(ExitStack())
        if with_workers:
            running_workers.enter_context(local_workers(server, local_url, count=with_workers, isolation=isolation))
        if not server.rooms:
            log.info("Next, make a room: dtf room create NAME --data %s", data_dir)
        for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises the signal again when it has stopped.
            signal.signal(number, lambda *_: None)
        sslproto.SSLProtocol.max_size = 1 << 14  # Or each connection gets 256 kB.
        # With 500 workers a full collection stops everything for 0.1 s, and by default there is one every 4 s.
        gc.freeze()
        gc.set_threshold(2000, 5, 200)
        _HttpServer(config, server, running_workers.close).run([listener])
        log.info("The server has stopped.")


def make_app(server: ServerState) -> FastAPI:
    """Assemble the API's routes, the dashboard's pages and the background tasks."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        background = [asyncio.create_task(server.dispatch()), asyncio.create_task(maintenance.keep_collecting(server))]
        yield
        for task in background:
            task.cancel()

    # FastAPI's own pages load their scripts from another host.
    app = FastAPI(title="dtf pool", version=__version__, lifespan=lifespan, docs_url=None, redoc_url=None)
    app.router.redirect_slashes = False
    app.state.server, app.state.downloads = server, Downloads()
    app.state.member_limiter = access.RateLimiter(*access.MEMBER_RATE)
    app.state.anonymous_limiter = access.RateLimiter(*access.ANONYMOUS_RATE)
    for_workers = rounds.router, rounds.uploads, workers.router, tasks.router, workers.link_probes
    for_people = jobs.router, members.room_router, members.router, admin.router
    for router in (*for_workers, files.router, *for_people, app.state.downloads.router, web.pages()):
        app.include_router(router)
    add_error_handlers(app, OperationalError)

    @app.get("/health", tags=["anyone"])
    async def health() -> dict[str, str]:
        return {"status": "ok", "version": __version__}

    return app


class _HttpServer(uvicorn.Server):
    """A uvicorn server that stops the local workers, and ends the long polls, before it shuts down."""

    def __init__(self, config: uvicorn.Config, server: ServerState, stop_workers: Callable[[], None]) -> None:
        super().__init__(config)
        self._server, self._stop_workers = server, stop_workers

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await run_sync(self._stop_workers)  # While their jobs can still send what they save.
        self._server.is_closing = True
        self._server.wake_long_polls()
        await super().shutdown(sockets)
