"""Addresses, ports and interfaces."""

import errno
import ipaddress
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import psutil

from dtf.errors import UsageError

LOOPBACK, EVERY_INTERFACE = "127.0.0.1", "0.0.0.0"
CHOOSING_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
#: Interfaces of InfiniBand and Slingshot, which NCCL finds best by itself.
_FABRIC = ("ib", "hsn")
#: Interfaces that lead to this machine's own containers and virtual machines, if anywhere.
_INTERNAL = ("docker", "br-", "veth", "virbr", "cni", "podman", "lxc", "lxd", "vmnet", "bridge", "bmc", "idrac")


@dataclass(frozen=True)
class Interface:
    """A network interface of this machine."""

    name: str
    addresses: list[str]
    mbit_s: int

    @property
    def is_outward(self) -> bool:
        """Whether it may lead to other hosts."""
        return not self.name.startswith(_INTERNAL) and not is_loopback(self.addresses[0])


def find_interfaces() -> list[Interface]:
    """The interfaces that are up and have an address: first the likeliest to lead to other hosts, and the fastest."""
    found, stats = [], psutil.net_if_stats()
    for name, entries in psutil.net_if_addrs().items():
        own = (e.address for family in (socket.AF_INET, socket.AF_INET6) for e in entries if e.family == family)
        addresses = [address for address in own if not address.lower().startswith("fe80:")]
        if addresses and (name not in stats or stats[name].isup):
            found.append(Interface(name, addresses, stats[name].speed if name in stats else 0))
    return sorted(found, key=_preference)


def _preference(interface: Interface) -> tuple[bool, bool, bool, int]:
    is_fabric = interface.name.startswith(_FABRIC)
    return is_loopback(interface.addresses[0]), not interface.is_outward, not is_fabric, -interface.mbit_s


def matches(name: str, pattern: str) -> bool:
    """Whether an interface's name matches a pattern of NCCL's.

    A pattern lists prefixes with commas between. `=` in front asks for whole names, and `^` before all excludes them.
    """
    listed = pattern.removeprefix("^")
    items = tuple(item.strip() for item in listed.removeprefix("=").split(","))
    return (name in items if listed.startswith("=") else name.startswith(items)) != pattern.startswith("^")


def allowed_interfaces(env: Mapping[str, str]) -> list[Interface]:
    """The interfaces that GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME allows, best first. None at all is an error."""
    found = find_interfaces()
    if (variable := choosing_variable(env)) is None:
        return found
    if allowed := [interface for interface in found if matches(interface.name, env[variable])]:
        return allowed
    outward = " or ".join(interface.name for interface in found if interface.is_outward) or "one of them"
    raise UsageError(
        f"{variable} is {env[variable]}, but the interfaces of {socket.gethostname()} are "
        f"{', '.join(interface.name for interface in found)}. Name {outward}, or unset it. "
        "Where hosts differ, list all their names, with commas between."
    )


def choosing_variable(env: Mapping[str, str]) -> str | None:
    """The name of the variable by which the user has limited the interfaces, if any."""
    return next((name for name in CHOOSING_VARIABLES if env.get(name)), None)


def own_addresses(env: Mapping[str, str]) -> list[str]:
    """Where other hosts should try to reach this one, in order. Its name is of no use: it may mean 127.0.1.1."""
    return [address for interface in allowed_interfaces(env) for address in interface.addresses]


def interface_variables(address: str, env: Mapping[str, str]) -> dict[str, str]:
    """What points Gloo and NCCL at the interface with `address`, as far as the user's own choice allows.

    Left to itself, Gloo uses whatever the host name resolves to, and it knows no patterns.
    """
    found, own = find_interfaces(), env.get("GLOO_SOCKET_IFNAME")
    if is_loopback(address) and found and is_loopback(found[-1].addresses[0]):
        loopback = {"GLOO_SOCKET_IFNAME": found[-1].name, "NCCL_SOCKET_IFNAME": f"={found[-1].name}"}
        unset = {variable: value for variable, value in loopback.items() if not env.get(variable)}
        return {**_resolve_interfaces(address, env, found), **unset} if own else unset
    return _resolve_interfaces(address, env, found) if found else {}


def _resolve_interfaces(address: str, env: Mapping[str, str], found: list[Interface]) -> dict[str, str]:
    if set(env.get("GLOO_SOCKET_IFNAME", "").split(",")) <= {interface.name for interface in found}:
        return {}
    allowed = allowed_interfaces(env)
    name = next(
        (interface for interface in allowed if address.partition("%")[0] in interface.addresses), allowed[0]
    ).name
    if env.get("NCCL_SOCKET_IFNAME") or any(interface.name.startswith(_FABRIC) for interface in found):
        return {"GLOO_SOCKET_IFNAME": name}
    return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"}


def is_loopback(host: str) -> bool:
    """Whether `host` means "this machine" on every machine. A name that resolves to 127.0.1.1 does not."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _is_address(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_link_local
    except ValueError:
        return False


def is_this_machine(host: str) -> bool:
    """Whether a name or an address belongs to this machine."""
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


def listen(hosts: Sequence[str], port: int) -> socket.socket:
    """A socket that peers reach as any of `hosts`.

    It is bound to one address if that is all they name. A host name, or the address of a NAT gateway, does not tell
    on which interface peers will arrive, so the socket then takes them all.
    """
    host = hosts[0]
    if is_loopback(host) or (len(hosts) == 1 and _is_address(host)):
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            return socket.create_server((host, port), family=family, backlog=4096)
        except OSError as error:
            if is_loopback(host) or error.errno != errno.EADDRNOTAVAIL:
                raise
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)
    return socket.create_server(("", port), backlog=4096)


def connect(host: str, port: int, timeout_s: float) -> socket.socket:
    """A TCP connection to another socket, or OSError."""
    sock = socket.create_connection((host, port), timeout=timeout_s)
    if sock.getsockname() == sock.getpeername():  # TCP joins a socket to itself when it is given the port it dials.
        sock.close()
        raise ConnectionRefusedError("nothing listens there")
    return sock


def local_address(sock: socket.socket) -> str:
    """The address of this machine that a connected socket uses."""
    return str(sock.getsockname()[0]).removeprefix("::ffff:")


def peer_address(sock: socket.socket) -> str:
    """The address of the other end of a connected socket."""
    return str(sock.getpeername()[0]).removeprefix("::ffff:")


def is_on_loopback(sock: socket.socket) -> bool:
    """Whether both ends of a connection have loopback addresses."""
    try:
        return is_loopback(local_address(sock)) and is_loopback(peer_address(sock))
    except OSError:  # The peer has gone, which the next read reports.
        return False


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
