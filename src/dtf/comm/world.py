"""`dtf.init()`: from a launcher's variables to a world of connected ranks."""

import atexit
import os
import secrets
import socket
import sys
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import HashStore, PrefixStore, Store, rendezvous  # type: ignore[attr-defined]

from dtf.cluster import network
from dtf.comm import generators
from dtf.comm.device import choose_backend, choose_device
from dtf.errors import DtfError, UsageError, require_int
from dtf.link import control
from dtf.log import get_logger

log = get_logger()


@dataclass(frozen=True)
class World:
    """This process's place in the job."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    device: torch.device
    backend: str


_world: World | None = None


def init(
    backend: str | None = None,
    world_size: int | None = None,
    device: str | torch.device | None = None,
    seed: int | None = None,
    deterministic: bool = False,
) -> World:
    """Find this rank's device and backend, connect the ranks, and seed the generators alike on all.

    A second call returns the same world, and applies only `seed` and `deterministic`.
    """
    global _world
    if seed is not None:
        seed = require_int("seed", seed, 0)
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.benchmark = False
        torch.use_deterministic_algorithms(True)
    if _world is None:
        _world = _connect(backend and backend.lower(), world_size, device)
        generators.seed_unless_seeded()
    elif device is not None and torch.device(device).type != _world.device.type:
        log.warning("This process is on %s already, so device=%r has no effect.", _world.device, str(device))
    if seed is not None:
        generators.seed(seed, _world.device)
        generators.mark_parted(False)
    return _world


def _connect(backend: str | None, world_size: int | None, wanted: str | torch.device | None) -> World:
    adopted = dist.is_initialized()
    launched = adopted or "WORLD_SIZE" in os.environ
    if adopted:
        rank, size, backend = dist.get_rank(), dist.get_world_size(), str(dist.get_backend())
    else:
        size = _number("WORLD_SIZE", 1)
        rank = _number("RANK", 0 if size == 1 else None) if launched else 0
        if rank >= size:
            raise UsageError(f"RANK is {rank}, but WORLD_SIZE is {size}. Unset both, and use `dtf launch`.")
    if world_size is not None and require_int("world_size", world_size) != size:
        if not launched:
            raise UsageError(
                f"world_size={world_size} needs a launcher to start the ranks: dtf launch -n {world_size} SCRIPT.py"
            )
        log.warning("The launcher started %d rank(s), so world_size=%d is ignored.", size, world_size)
    local_rank = _number("LOCAL_RANK", rank)
    device = choose_device(wanted, backend, local_rank, size)
    if device.type in ("cuda", "xpu"):
        torch.accelerator.set_device_index(device.index)
    timeout_s = _number("DTF_TIMEOUT", 1800)
    if not adopted or backend is None:
        backend = choose_backend(backend, device)
        _start_group(backend, rank, size, device, timeout_s)
    if size > 1:
        os.environ["RANK"] = str(rank)  # Loggers read it, and a group that the script made need not set it.
        _start_control(rank, size, device, timeout_s)
        log.info("%d ranks on %s, with %s.", size, device.type, backend)
    return World(rank, size, local_rank, _number("LOCAL_WORLD_SIZE", size), device, backend)


def _number(name: str, default: int | None) -> int:
    text = os.environ.get(name, "").strip()
    if text.isdecimal():
        return int(text)
    if text or default is None:
        raise UsageError(f"{name} must be a whole number, but it is {text or 'not set'}. Set it, or use `dtf launch`.")
    return default


def _start_group(backend: str, rank: int, size: int, device: torch.device, timeout_s: int) -> None:
    timeout = timedelta(seconds=timeout_s)
    store: Store = HashStore()
    if size > 1:
        host, port = os.environ.get("MASTER_ADDR"), _number("MASTER_PORT", None)
        if not host:
            raise UsageError(f"WORLD_SIZE is {size}, but MASTER_ADDR is not set. Set it, or use `dtf launch`.")
        if rank != 0:  # Torch would wait too, but it sleeps for half a second or more between tries.
            _dial(host, port, rank, timeout_s).close()
        store, _, _ = next(rendezvous("env://", rank, size, timeout=timeout))
        # torchrun's store still has the addresses of the attempt before. Each machine counts its own restarts,
        # so only on one machine can that count tell them apart.
        if _number("LOCAL_WORLD_SIZE", size) == size:
            store = PrefixStore(f"attempt {_number('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    device_id = device if backend == "nccl" and size > 1 else None
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout, device_id=device_id)
    atexit.register(_stop_group)


def _stop_group() -> None:
    control.current().close()
    # After an uncaught exception a collective may be pending, for which NCCL would wait.
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()


def _start_control(rank: int, size: int, device: torch.device, timeout_s: int) -> None:
    host = os.environ.get("MASTER_ADDR") or socket.gethostname()
    via = torch.device("cpu") if device.type == "meta" else device
    if rank == 0:
        with network.listen(host, 0) as listener:
            secret = secrets.token_hex(16)
            dist.broadcast_object_list([host, listener.getsockname()[1], secret], 0, device=via)
            control.host(listener, size, secret, timeout_s)
    else:
        invitation = [host, "", ""]
        dist.broadcast_object_list(invitation, 0, device=via)
        host = os.environ.get("MASTER_ADDR") or invitation[0]
        control.join(_dial(host, int(invitation[1]), rank, min(timeout_s, 60)), rank, size, invitation[2], timeout_s)


def _dial(host: str, port: int, rank: int, timeout_s: int) -> socket.socket:
    try:
        return network.connect(host, port, timeout_s)
    except OSError as error:
        raise DtfError(
            f"Rank {rank} cannot reach rank 0 at {host}:{port} ({error}). Check that MASTER_ADDR is the "
            "machine of rank 0, and that its firewall lets the job's machines in on all ports."
        ) from None
