"""Checks of a host's network, RDMA, shared memory, limits and disk."""

import resource
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from dtf.cluster import network, rdma
from dtf.cluster.hosts import list_some
from dtf.doctor.findings import Finding, error, ok, warning
from dtf.errors import UsageError
from dtf.files import why_unwritable

_GIB = 1 << 30


def check_machine(env: Mapping[str, str]) -> Iterator[Finding]:
    """Runs all the checks of this module."""
    ports = rdma.find_ports()
    # Each by itself, since Gloo and NCCL each obey their own.
    choices = [{name: env[name]} for name in network.CHOOSING_VARIABLES if env.get(name)]
    found = [check_interfaces(choice) for choice in choices or [{}]]
    yield from [finding for finding in found if finding.status != "ok"] or found[:1]
    yield from check_rdma(ports, env)
    if Path("/dev/shm").is_dir():  # macOS has none, and needs none.
        yield check_shared_memory(Path("/dev/shm"))
    yield check_limits(has_rdma=bool(rdma.choose_ports(ports)))
    yield check_disk(Path.cwd())


def check_interfaces(env: Mapping[str, str]) -> Finding:
    """Checks that an interface which `env` allows leads to other hosts."""
    try:
        outward = [interface for interface in network.allowed_interfaces(env) if interface.is_outward]
    except UsageError as problem:
        message, _, fix = str(problem).rpartition(". ")
        return error("interfaces", f"{message}.", fix)
    if not outward and (others := [other.name for other in network.find_interfaces() if other.is_outward]):
        variable = str(network.choosing_variable(env))
        message = f"{variable} is {env[variable]}, which does not lead to other hosts."
        return warning("interfaces", message, f"For a job on several, unset it, or name {' or '.join(others)}.")
    if not outward:
        return warning("interfaces", "None leads to other hosts.", "One machine needs none. For more, connect it.")
    return ok("interfaces", list_some(map(_describe_interface, outward)))


def _describe_interface(interface: network.Interface) -> str:
    speed = f" ({interface.mbit_s / 1000:g} Gbit/s)" if interface.mbit_s > 0 else ""
    return f"{interface.name} {interface.addresses[0]}{speed}"


def check_rdma(ports: Sequence[rdma.Port], env: Mapping[str, str]) -> Iterator[Finding]:
    """Checks that NCCL can use the host's RDMA ports, if it has any."""
    chosen = rdma.choose_ports(ports)
    if not ports:
        yield ok("rdma", "No adapter, so hosts talk over TCP")
    if not chosen:  # Beside ports that work, one without a cable is nothing unusual.
        for port in ports:
            assert port.problem is not None
            yield warning("rdma", f"{port.name} {port.problem[0]}, so NCCL would fall back to TCP.", port.problem[1])
        return
    if env.get("NCCL_IB_DISABLE") == "1" or env.get("NCCL_NET", "").lower() == "socket":
        yield warning(
            "rdma", f"{chosen[0].fabric} is up, but NCCL is told to use TCP.", "Unset NCCL_IB_DISABLE and NCCL_NET."
        )
        return
    listed = list_some(port.name + (f" ({port.gbit_s:g} Gbit/s)" if port.gbit_s else "") for port in chosen)
    unused = list_some(f"{p.name} {p.problem[0] if p.problem else 'is slower'}" for p in ports if p not in chosen)
    plugin = "" if chosen[0].fabric in rdma.VERBS else ". NCCL needs the aws-ofi-nccl plugin for it"
    yield ok("rdma", f"{chosen[0].fabric} on {listed}{f'; {unused}' if unused else ''}{plugin}")


def check_shared_memory(folder: Path) -> Finding:
    """Checks that there is enough shared memory for NCCL and for loader workers."""
    total, _, free = shutil.disk_usage(folder)
    if total and total < _GIB:
        fix = "Give the container more: --shm-size=8g, or in Kubernetes an emptyDir with medium Memory."
        return warning("shared memory", f"{folder} holds only {_size(total)}; NCCL and loaders need more.", fix)
    if total and free < _GIB / 2:
        return warning("shared memory", f"{folder} is nearly full.", "Remove what ended jobs have left in it.")
    return ok("shared memory", f"{_size(free)} free" if total else "No limit")


def check_limits(*, has_rdma: bool) -> Finding:
    """Checks the limits on open files and on locked memory."""
    files, locked = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK))
    if has_rdma and locked != resource.RLIM_INFINITY and locked < _GIB:
        fix = "Set `ulimit -l unlimited`, in limits.conf and for the scheduler's daemon. Docker: --ulimit memlock=-1"
        return warning("limits", f"Only {_size(locked)} of memory may be locked, and RDMA needs more.", fix)
    if files != resource.RLIM_INFINITY and files < 4096:
        return warning("limits", f"A process may open only {files} files; loaders need more.", "ulimit -n 65536")
    memory = "any amount" if locked == resource.RLIM_INFINITY else _size(locked)
    return ok("limits", f"{files} open files, {memory} of locked memory")


def check_disk(folder: Path) -> Finding:
    """Checks that a folder can be written, and has room for checkpoints."""
    if problem := why_unwritable(folder):
        fix = "Free some space or quota, or work in a project or scratch directory."
        return error("disk", f"{folder} cannot be written: {problem}.", fix)
    if (free := shutil.disk_usage(folder).free) < 5 * _GIB:
        fix = "Free some space, or keep checkpoints elsewhere with --run-dir."
        return warning("disk", f"{folder} has only {_size(free)} free.", fix)
    return ok("disk", f"{_size(free)} free in {folder}")


def _size(count: float) -> str:
    return f"{count / _GIB:.0f} GiB" if count >= 2 * _GIB else f"{count / (1 << 20):.4g} MiB"
