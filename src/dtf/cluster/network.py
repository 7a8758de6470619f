"""Addresses, ports and interfaces."""

import ipaddress
import socket
import time

import psutil


def is_loopback(host: str) -> bool:
    """Whether `host` means "this machine" on every machine. A name that resolves to 127.0.1.1 does not."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_this_machine(host: str) -> bool:
    try:
        candidates = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    except OSError:
        return host == socket.gethostname()
    for family, kind, _, _, address in candidates:
        try:
            with socket.socket(family, kind) as probe:
                probe.bind(address)
                return True
        except OSError:
            continue
    return False


def listen(host: str, port: int) -> socket.socket:
    """A socket that peers reach as `host`: on loopback alone if `host` is that, else on every interface."""
    if is_loopback(host):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=4096)
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)
    return socket.create_server(("", port), backlog=4096)


def connect(host: str, port: int, timeout_s: float) -> socket.socket:
    """Connect to a peer that may not be listening yet. Raises the last OSError when time is up."""
    deadline = time.monotonic() + timeout_s
    pause_s = 0.005
    while True:
        try:
            sock = socket.create_connection((host, port), timeout=min(timeout_s, 10))
            if sock.getsockname() != sock.getpeername():
                return sock
            sock.close()  # TCP joins a socket to itself when it is given the port that it dials.
        except OSError:
            if time.monotonic() > deadline:
                raise
        time.sleep(pause_s)
        pause_s = min(pause_s * 1.1, 0.5)


def local_address(sock: socket.socket) -> str:
    """The address of this machine that a connected socket uses."""
    return str(sock.getsockname()[0]).removeprefix("::ffff:")


def interface_of(address: str) -> str | None:
    wanted = "127.0.0.1" if is_loopback(address) else address.partition("%")[0]
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == wanted for entry in entries):
            return name
    return None


def keep_alive(sock: socket.socket) -> None:
    """Have a silent connection fail about a minute after its peer's machine has vanished."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    # macOS calls the first of these TCP_KEEPALIVE.
    for name, value in (
        ("TCP_KEEPIDLE", 20),
        ("TCP_KEEPALIVE", 20),
        ("TCP_KEEPINTVL", 10),
        ("TCP_KEEPCNT", 4),
    ):
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
