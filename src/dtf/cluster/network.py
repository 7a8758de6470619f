"""Addresses, ports and interfaces."""

import ipaddress
import socket
from collections.abc import Mapping
from dataclasses import dataclass

import psutil

from dtf.errors import UsageError

CHOOSING_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
#: Interfaces of InfiniBand and Slingshot, which NCCL finds best by itself.
_FABRIC = ("ib", "hsn")
#: Interfaces that lead to this machine's own containers and guests, if anywhere.
_INTERNAL = ("docker", "br-", "veth", "virbr", "cni", "podman", "lxc", "lxd", "vmnet", "bridge", "bmc", "idrac")


@dataclass(frozen=True)
class Interface:
    name: str
    addresses: list[str]
    mbit_s: int

    @property
    def is_outward(self) -> bool:
        return not self.name.startswith(_INTERNAL) and not is_loopback(self.addresses[0])


def find_interfaces() -> list[Interface]:
    """Those that are up and have an address: first the likeliest to lead to other hosts, and the fastest."""
    found, stats = [], psutil.net_if_stats()
    for name, entries in psutil.net_if_addrs().items():
        own = (e.address for family in (socket.AF_INET, socket.AF_INET6) for e in entries if e.family == family)
        addresses = [address for address in own if not address.lower().startswith("fe80:")]
        if addresses and (name not in stats or stats[name].isup):
            found.append(Interface(name, addresses, stats[name].speed if name in stats else 0))
    return sorted(
        found,
        key=lambda it: (is_loopback(it.addresses[0]), not it.is_outward, not it.name.startswith(_FABRIC), -it.mbit_s),
    )


def matches(name: str, pattern: str) -> bool:
    """NCCL's patterns: prefixes with commas between, `=` first for whole names, and `^` before all to exclude."""
    listed = pattern.removeprefix("^")
    items = tuple(item.strip() for item in listed.removeprefix("=").split(","))
    return (name in items if listed.startswith("=") else name.startswith(items)) != pattern.startswith("^")


def allowed_interfaces(env: Mapping[str, str]) -> list[Interface]:
    found = find_interfaces()
    if (variable := choosing_variable(env)) is None:
        return found
    if allowed := [interface for interface in found if matches(interface.name, env[variable])]:
        return allowed
    outward = " or ".join(it.name for it in found if it.is_outward) or "one of them"
    raise UsageError(
        f"{variable} is {env[variable]}, but the interfaces of {socket.gethostname()} are "
        f"{', '.join(interface.name for interface in found)}. Name {outward}, or unset it. "
        "Where hosts differ, list all their names, with commas between."
    )


def choosing_variable(env: Mapping[str, str]) -> str | None:
    """The one by which the user has limited the interfaces."""
    return next((name for name in CHOOSING_VARIABLES if env.get(name)), None)


def own_addresses(env: Mapping[str, str]) -> list[str]:
    """Where other hosts should try to reach this one, in order. Its name is of no use: it may mean 127.0.1.1."""
    return [address for interface in allowed_interfaces(env) for address in interface.addresses]


def interface_variables(address: str, env: Mapping[str, str]) -> dict[str, str]:
    """What points Gloo and NCCL at the interface with `address`, as far as the user's own choice allows.

    Left to itself, Gloo uses whatever the host name resolves to, and it knows no patterns.
    """
    found, own = find_interfaces(), env.get("GLOO_SOCKET_IFNAME")
    if own and set(own.split(",")) <= {interface.name for interface in found}:
        return {}
    if is_loopback(address) and not own:
        return {"GLOO_SOCKET_IFNAME": found[-1].name} if found else {}
    allowed = allowed_interfaces(env)
    name = next((it for it in allowed if address.partition("%")[0] in it.addresses), allowed[0]).name
    if env.get("NCCL_SOCKET_IFNAME") or any(interface.name.startswith(_FABRIC) for interface in found):
        return {"GLOO_SOCKET_IFNAME": name}
    return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"}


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
    sock = socket.create_connection((host, port), timeout=timeout_s)
    if sock.getsockname() == sock.getpeername():  # TCP joins a socket to itself when it is given the port it dials.
        sock.close()
        raise ConnectionRefusedError("nothing listens there")
    return sock


def local_address(sock: socket.socket) -> str:
    """The address of this machine that a connected socket uses."""
    return str(sock.getsockname()[0]).removeprefix("::ffff:")


def peer_address(sock: socket.socket) -> str:
    return str(sock.getpeername()[0]).removeprefix("::ffff:")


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
