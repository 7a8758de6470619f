"""`dtf server`: where it listens, and with what protection."""

import gc
import logging
import signal
import socket
from asyncio import sslproto
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import uvicorn
from anyio.to_thread import run_sync

from dtf.cluster import network
from dtf.errors import UsageError
from dtf.link.wire import allow_connections
from dtf.log import get_logger
from dtf.pool.connection import parse_server
from dtf.pool.home import ADDRESS, ADMIN_TOKEN, occupy
from dtf.pool.listener import listen
from dtf.pool.server import accounts, tls
from dtf.pool.server.app import make_app
from dtf.pool.server.core import Core, Settings
from dtf.pool.server.presence import MOST_WORKERS

log = get_logger()
#: Is given the core and this machine's own address for it, and lasts as long as the server.
LocalWorkers = Callable[[Core, str], AbstractContextManager[object]]


@dataclass(frozen=True)
class Front:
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
        """A tunnel ends on loopback, but what comes through it has crossed the internet."""
        is_tunnelled = self.public_url is not None and parse_server(self.public_url).scheme == "https"
        return not self.is_behind_proxy and bool(self.certificate or is_tunnelled or not network.is_loopback(self.host))

    def url(self, host: str, port: int) -> str:
        return f"{'https' if self.has_tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def serve(front: Front, home: Path, *, reset_admin: bool, local_workers: LocalWorkers | None, **settings: Any) -> None:
    with ExitStack() as stack:
        stack.enter_context(occupy(home, "server", "uvicorn.error"))
        certificate = front.certificate or tls.own_certificate(home)
        fingerprint = tls.fingerprint(certificate, front.key)
        listener = stack.enter_context(listen(front.host, front.port))
        port, is_everywhere = listener.getsockname()[1], front.host in ("0.0.0.0", "::")
        here = front.url("127.0.0.1" if is_everywhere else front.host, port)
        there = front.url(network.own_addresses({})[0], port) if is_everywhere else here
        url = str(parse_server(front.public_url)) if front.public_url else there
        core = Core(Settings(home, url, fingerprint, **settings))
        stack.callback(core.engine.dispose)
        accounts.admit_host(core, reset=reset_admin)
        (home / ADDRESS).write_text(f"{here}\n")
        allow_connections(8 * MOST_WORKERS)
        config = uvicorn.Config(
            make_app(core),
            http="h11",  # It bounds the size of a request's headers.
            ws="none",
            log_config=None,
            log_level=logging.ERROR,
            access_log=False,
            server_header=False,
            proxy_headers=front.is_behind_proxy,
            timeout_keep_alive=60,
            timeout_graceful_shutdown=2,
            ssl_certfile=certificate if front.has_tls else None,
            ssl_keyfile=front.key,
        )
        log.info(
            "The pool is at %s%s, with its dashboard. Its admin token is in %s.",
            here,
            f", and for members {url}" * (url != here),
            home / ADMIN_TOKEN,
        )
        guests = stack.enter_context(ExitStack())
        guests.enter_context(local_workers(core, here) if local_workers else nullcontext())
        if not core.rooms:
            log.info("Next, make a room: dtf room create NAME --data %s", home)
        for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises the signal again when it has stopped.
            signal.signal(number, lambda *_: None)
        sslproto.SSLProtocol.max_size = 1 << 14  # Or each connection gets 256 kB.
        # With 500 workers a full collection stops everything for 0.1 s, and by default there is one every 4 s.
        gc.freeze()
        gc.set_threshold(2000, 5, 200)
        _Server(config, core, guests.close).run([listener])
        log.info("The server has stopped.")


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, core: Core, dismiss_guests: Callable[[], None]) -> None:
        super().__init__(config)
        self._core, self._dismiss_guests = core, dismiss_guests

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await run_sync(self._dismiss_guests)  # While their jobs can still send what they save.
        self._core.is_closing = True
        self._core.look_again()
        await super().shutdown(sockets)
