"""This machine's RDMA ports, from sysfs, and which of them NCCL should use."""

import ctypes
import os
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dtf.errors import DtfError

#: The fabrics that NCCL drives by itself. The others need the libfabric plugin (aws-ofi-nccl).
VERBS = ("InfiniBand", "RoCE")


@dataclass(frozen=True)
class Port:
    """One port of an RDMA adapter."""

    #: As NCCL spells it: mlx5_0:1.
    name: str
    #: InfiniBand, RoCE, EFA or Slingshot.
    fabric: str
    gbit_s: float = 0.0
    #: Why it cannot be used, and the fix.
    problem: tuple[str, str] | None = None


def find_ports(root: Path = Path("/")) -> list[Port]:
    """Every port, usable or not."""
    classes = root / "sys/class"
    verbs = {
        _read(path): root / "dev/infiniband" / path.parent.name for path in classes.glob("infiniband_verbs/*/ibdev")
    }
    ports = []
    for path in sorted(classes.glob("infiniband/*/ports/*")):
        device = path.parents[1]
        efa = _read(device / "device/vendor") == "0x1d0f"
        fabric = "EFA" if efa else {"InfiniBand": "InfiniBand", "Ethernet": "RoCE"}.get(_read(path / "link_layer"))
        rate = re.match(r"\d+(\.\d+)?", _read(path / "rate"))
        if fabric:
            problem = _problem(_read(path / "state").rpartition(" ")[2], verbs.get(device.name))
            ports.append(Port(f"{device.name}:{path.name}", fabric, float(rate[0]) if rate else 0.0, problem))
    return ports + [Port(path.name, "Slingshot") for path in sorted(classes.glob("cxi/cxi*"))]


def choose_ports(ports: Sequence[Port]) -> list[Port]:
    """The usable ports of the fastest fabric, less any that are far slower, such as one for management.

    Left alone, NCCL takes InfiniBand and RoCE ports together, and fails when it pairs one with the other.
    """
    usable = [port for port in ports if port.problem is None]
    if not usable:
        return []
    fabrics = sorted({port.fabric for port in usable})
    best = max(fabrics, key=lambda name: (name not in VERBS, sum(p.gbit_s for p in usable if p.fabric == name)))
    fastest = max(port.gbit_s for port in usable if port.fabric == best)
    return [port for port in usable if port.fabric == best and port.gbit_s >= fastest / 2]


def nccl_variables() -> dict[str, str]:
    """What keeps NCCL to the chosen ports, if it would take others too."""
    ports = find_ports()
    chosen = [port.name for port in choose_ports(ports) if port.fabric in VERBS]
    others = any(port.problem is None and port.name not in chosen for port in ports)
    return {"NCCL_IB_HCA": "=" + ",".join(chosen)} if chosen and others else {}


def require_usable_port() -> None:
    """Raises an error with the reason, if this machine has no usable port."""
    ports = find_ports()
    if not choose_ports(ports):
        reasons = (f"{port.name} {port.problem[0]}. {port.problem[1]}" for port in ports if port.problem)
        reason = next(reasons, "it has no such adapter, or no driver for it. Use other hosts, or drop --require-rdma.")
        raise DtfError(f"RDMA is required, but {socket.gethostname()} has no usable port: {reason}")


def _problem(state: str, verbs_device: Path | None) -> tuple[str, str] | None:
    if state == "INIT":
        return "has a link but no subnet manager", "Have opensm, or the switch's own manager, started."
    if state != "ACTIVE":
        return f"is {state.lower() or 'in an unknown state'}", "Check its cable and its switch port."
    if verbs_device is None:
        return "has no uverbs device", "Load the driver: modprobe ib_uverbs."
    if not os.access(verbs_device, os.R_OK | os.W_OK):
        return f"needs {verbs_device}, which cannot be opened", "In a container, add --device /dev/infiniband."
    if not has_libibverbs():
        return "needs libibverbs, which does not load", "Install rdma-core (libibverbs1 and ibverbs-providers)."
    return None


def has_libibverbs() -> bool:
    """Whether the library through which NCCL uses InfiniBand and RoCE can be loaded."""
    try:
        ctypes.CDLL("libibverbs.so.1")
    except OSError:
        return False
    return True


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
