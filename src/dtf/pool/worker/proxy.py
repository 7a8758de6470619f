"""The HTTP proxy through which a sandbox with no network installs its requirements.

The worker runs it on a Unix socket in the sandbox's /tmp. It reaches public addresses, and the lender's package index.
"""

import asyncio
import base64
import ipaddress
import re
import socket
import threading
import urllib.request
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import SplitResult, unquote, urlsplit

import psutil

from dtf.wan.transport import short_name

Network = ipaddress.IPv4Network | ipaddress.IPv6Network
Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]

#: By name, since a site's DNS may point these at a cache on its own network.
_PYPI = ("https://pypi.org", "https://files.pythonhosted.org")
_INDEX_SETTINGS = ("index-url", "extra-index-url", "find-links")
_IPV6_INTERNET, _NAT64 = ipaddress.IPv6Network("2000::/3"), ipaddress.IPv6Network("64:ff9b::/96")
#: Azure's services for a machine, the one cloud endpoint of this kind with a public address.
_AZURE_HOST = ipaddress.IPv4Address("168.63.129.16")
_LOCAL_NAME = re.compile(r"[^.]*\.?|.*\.(localhost|localdomain|local|internal|lan|home\.arpa)\.?")
_REQUEST = re.compile(r"([A-Z]+) ([!-~]+) HTTP/1\.[01]\r\n((?:[\w-]+:[^\r\n]*\r\n)*)\r\n", re.ASCII)
_NOT_FORWARDED = ("host", "connection", "keep-alive", "upgrade", "transfer-encoding", "proxy-")
_MAX_CONNECTIONS, _CONNECT_TIMEOUT_S, _CHUNK_BYTES = 128, 10, 1 << 16


def is_public(text: str, own_networks: Sequence[Network] = ()) -> bool:
    """Whether an IP address is on the internet, and not in one of this machine's own networks."""
    address = ipaddress.ip_address(text)
    if any(address in network for network in own_networks):
        return False
    if isinstance(address, ipaddress.IPv6Address):
        embedded = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else address.ipv4_mapped
        if embedded := embedded or address.sixtofour:
            return is_public(str(embedded), own_networks)
        return address in _IPV6_INTERNET and address.is_global
    return address.is_global and not address.is_multicast and address != _AZURE_HOST


def find_own_networks() -> list[Network]:
    """The subnets of this machine's interfaces. Under IPv6, and on a campus, a LAN has public addresses."""
    networks = []
    for entries in psutil.net_if_addrs().values():
        for entry in entries:
            if entry.family in (socket.AF_INET, socket.AF_INET6) and entry.netmask:
                prefix_bits = int(ipaddress.ip_address(entry.netmask)).bit_count()
                if entry.family == socket.AF_INET6:  # DHCPv6 gives a /128 inside the LAN's /64.
                    prefix_bits = min(prefix_bits, 64)
                networks.append(ipaddress.ip_network((entry.address.partition("%")[0], prefix_bits), strict=False))
    return networks


class InstallProxy:
    """Checks and forwards each request. `settings` are pip's in that sandbox, and `note` writes to the job's log."""

    def __init__(self, settings: Mapping[str, str], note: Callable[[str], None]) -> None:
        self._settings, self._note = settings, note
        urls = [*_PYPI, *(url for name in _INDEX_SETTINGS for url in settings.get(name, "").split())]
        self._indexes = {_endpoint(urlsplit(url)) for url in urls if url.startswith(("http://", "https://"))}
        self._refused: set[str] = set()
        self._connections = 0

    @contextmanager
    def listening(self, path: Path) -> Iterator[None]:
        """Serve on that Unix socket until the block ends."""
        with socket.socket(socket.AF_UNIX) as listener:
            with short_name(path) as name:
                listener.bind(name)
            with _serving(listener, self._handle):
                yield

    async def _handle(self, client: Stream) -> None:
        self._connections += 1
        try:
            if self._connections <= _MAX_CONNECTIONS:  # A job must not use up the worker's file descriptors.
                await self._forward(client)
        finally:
            self._connections -= 1

    async def _forward(self, client: Stream) -> None:
        reader, writer = client
        if not (request := _REQUEST.fullmatch((await reader.readuntil(b"\r\n\r\n")).decode("latin-1"))):
            raise ValueError("not an HTTP request")
        method, target, header_lines = request.groups()
        is_tunnel = method == "CONNECT"
        url = urlsplit(f"https://{target}" if is_tunnel else target)
        host, port = _endpoint(url)
        if not re.fullmatch(r"[\w.:-]+", host) or not (is_tunnel or url.scheme == "http"):
            raise ValueError("not a request for a proxy")
        authority = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        upstream = self._upstream_for(url)
        if upstream and upstream.scheme not in ("http", "https"):
            self._refuse(writer, "502 Bad Gateway", "the proxy that the lender gave pip is not an HTTP proxy")
            return
        try:
            addresses = await self._allowed_addresses(host, port, has_upstream=upstream is not None)
            if not addresses:
                self._refuse(writer, "403 Forbidden", f"{authority} is neither public nor this worker's package index")
                return
            if upstream:
                server = await _connect([upstream.hostname or ""], _endpoint(upstream)[1], upstream.scheme == "https")
            else:
                server = await _connect(addresses, port, False)
        except OSError:
            self._refuse(writer, "502 Bad Gateway", f"the worker cannot reach {authority}")
            return
        with closing(server[1]):
            if is_tunnel:
                if upstream:
                    server[1].write(_head(f"CONNECT {authority}", {"host": authority, **_login(upstream)}))
                else:
                    writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
                await _splice(client, server)
                return
            fields = (line.split(":", 1) for line in header_lines.split("\r\n") if line)
            headers = {key.lower(): text.strip() for key, text in fields if not key.lower().startswith(_NOT_FORWARDED)}
            headers |= {"host": authority.removesuffix(":80"), "connection": "close", **_login(upstream)}
            path = url._replace(scheme="", netloc="", path=url.path or "/", fragment="").geturl()
            server[1].write(_head(f"{method} http://{authority}{path}" if upstream else f"{method} {path}", headers))
            # Only this request's body is sent on: a second request could be for a host that has not been checked.
            body_bytes = int(headers.get("content-length", 0))
            while body_bytes > 0:
                server[1].write(await reader.readexactly(min(body_bytes, _CHUNK_BYTES)))
                await server[1].drain()
                body_bytes -= _CHUNK_BYTES
            await _until_first(_copy(server[0], writer), reader.read(1))

    async def _allowed_addresses(self, host: str, port: int, *, has_upstream: bool) -> list[str]:
        """The addresses at which `host` may be reached, or none if it is forbidden.

        They are numeric, so that the name cannot resolve to another address by the time of the connection.
        """
        if (host, port) in self._indexes:
            return [host]
        try:
            found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except socket.gaierror:
            if not has_upstream:
                raise
            # Behind a proxy, often only the proxy can resolve the internet's names.
            return [] if _LOCAL_NAME.fullmatch(host) else [host]
        # IPv4 first, as a broken route for IPv6 takes longer to fail than pip waits.
        addresses, own_networks = [str(entry[4][0]) for entry in sorted(found)], find_own_networks()
        return addresses if all(is_public(address, own_networks) for address in addresses) else []

    def _upstream_for(self, url: SplitResult) -> SplitResult | None:
        """The lender's own proxy, if pip would use one for that URL."""
        settings = self._settings
        proxy = settings.get("proxy")
        if not proxy and not urllib.request.proxy_bypass_environment(url.netloc, {"no": settings.get("no_proxy", "")}):  # type: ignore[attr-defined]
            proxy = settings.get(f"{url.scheme}_proxy") or settings.get("all_proxy")
        return urlsplit(proxy if "://" in proxy else f"http://{proxy}") if proxy else None

    def _refuse(self, writer: asyncio.StreamWriter, status: str, reason: str) -> None:
        if reason not in self._refused and len(self._refused) < 10:
            self._refused.add(reason)
            self._note(f"A download has failed: {reason}.")
        writer.write(f"HTTP/1.1 {status}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n".encode())


@contextmanager
def proxy_variables(path: str) -> Iterator[dict[str, str]]:
    """In the sandbox: a port on its own loopback that leads to the proxy's socket, and the variables that name it."""

    async def forward(client: Stream) -> None:
        server = await asyncio.open_unix_connection(path)
        with closing(server[1]):
            await _splice(client, server)

    with socket.create_server(("127.0.0.1", 0)) as listener, _serving(listener, forward):
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        variables = {"http_proxy": url, "https_proxy": url, "all_proxy": url, "no_proxy": ""}
        yield {**variables, **{name.upper(): value for name, value in variables.items()}, "PIP_PROXY": url}


@contextmanager
def _serving(listener: socket.socket, handle: Callable[[Stream], Awaitable[None]]) -> Iterator[None]:
    """Handle the listener's connections in a thread. Those still open when the block ends are cut."""

    async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with (
            closing(writer),
            suppress(OSError, EOFError, ValueError, asyncio.LimitOverrunError, asyncio.CancelledError),
        ):
            await handle((reader, writer))

    async def serve(stop: socket.socket) -> None:
        with stop, closing(await asyncio.start_server(accept, sock=listener)):
            stop.setblocking(False)
            await asyncio.get_running_loop().sock_recv(stop, 1)

    listener.listen()
    ours, theirs = socket.socketpair()
    thread = threading.Thread(target=asyncio.run, args=(serve(theirs),), daemon=True)
    thread.start()
    try:
        yield
    finally:
        ours.close()
        thread.join()


def _endpoint(url: SplitResult) -> tuple[str, int]:
    return url.hostname or "", url.port or (443 if url.scheme == "https" else 80)


def _login(proxy: SplitResult | None) -> dict[str, str]:
    if not proxy or not proxy.username:
        return {}
    credentials = unquote(f"{proxy.username}:{proxy.password or ''}").encode()
    return {"proxy-authorization": f"Basic {base64.b64encode(credentials).decode()}"}


def _head(request: str, headers: Mapping[str, str]) -> bytes:
    lines = [f"{request} HTTP/1.1", *(f"{name.title()}: {value}" for name, value in headers.items()), "", ""]
    return "\r\n".join(lines).encode("latin-1")


async def _connect(hosts: Sequence[str], port: int, has_tls: bool) -> Stream:
    for host in hosts:
        with suppress(OSError, asyncio.TimeoutError):
            opening = asyncio.open_connection(host, port, ssl=has_tls, happy_eyeballs_delay=0.25)
            return await asyncio.wait_for(opening, _CONNECT_TIMEOUT_S)
    raise ConnectionError


async def _splice(first: Stream, second: Stream) -> None:
    await _until_first(_copy(first[0], second[1]), _copy(second[0], first[1]))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while chunk := await reader.read(_CHUNK_BYTES):
        writer.write(chunk)
        await writer.drain()


async def _until_first(*work: Awaitable[object]) -> None:
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
