"""The process group of the ranks that reach each other directly, which are usually the whole job."""

import atexit
import math
import os
import pickle
import socket
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import HashStore, PrefixStore, Store, rendezvous  # type: ignore[attr-defined]

from dtf.cluster import network
from dtf.cluster.ending import is_failing, watch_exit
from dtf.cluster.mpi import mpi_world
from dtf.cluster.placement import MPI_PREFIXES, Placement, size_of, whole_number
from dtf.cluster.variables import export
from dtf.comm import compat
from dtf.errors import UsageError
from dtf.rpc import control
from dtf.rpc.listener import retry

_of_island: Any = None


def remember_island_group() -> None:
    """Note torch's default group for `of_island`, before a job with rounds replaces it."""
    global _of_island
    _of_island = dist.group.WORLD


def of_island() -> Any:
    """The group of this rank's island: torch's default group, except in a job with rounds."""
    return _of_island


def mpi_size(place: Placement) -> int:
    """The number of ranks under backend="mpi"."""
    if not any(name.startswith(MPI_PREFIXES) for name in os.environ):
        fix = "Start them with `dtf launch --mpi`, or with mpiexec."
        if "SLURM_STEP_ID" in os.environ:
            fix = "Set SLURM_MPI_TYPE to your MPI's entry in `srun --mpi=list`, and use `dtf launch --mpi` or srun."
        raise UsageError(f'backend="mpi" needs ranks that are MPI processes. {fix}')
    return size_of(place, os.environ) if dist.is_mpi_available() else int(mpi_world(place).size)


def start(backend: str, rank: int, size: int, device: torch.device, timeout_s: int) -> None:
    """Start torch's default process group, and have it destroyed at exit."""
    timeout = timedelta(seconds=timeout_s)
    if backend == "mpi" and dist.is_mpi_available():
        dist.init_process_group("mpi", timeout=timeout)
        if (dist.get_rank(), dist.get_world_size()) != (rank, size):
            raise UsageError(
                f"The launcher made this rank {rank} of {size}, but to torch's MPI it is {dist.get_rank()} of "
                f"{dist.get_world_size()}. Start the job with the mpiexec of the MPI that torch was built with."
            )
    elif backend == "mpi":
        from dtf.comm import mpi

        mpi.register(mpi_world(Placement("", rank, size, None, None)))
        dist.init_process_group(mpi.NAME, store=HashStore(), rank=rank, world_size=size, timeout=timeout)
    else:
        store = _connect_store(rank, size, timeout) if size > 1 else HashStore()
        device_id = device if backend == "nccl" and size > 1 else None
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout, device_id=device_id)
    if device.type in ("cuda", "xpu") and size > 1:
        watch_exit()
    atexit.register(_stop)


def read_flight_recorder(backend: str) -> tuple[bytes, str]:
    """Torch's record of the last collectives, for `torchfrtrace`, and the oldest that has not ended, or ""."""
    record = compat.dump_flight_recorder(backend)
    contents = pickle.loads(record)
    for entry in contents.get("entries", ()):
        if entry["state"] != "completed" and not entry["retired"]:
            number = entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"]
            values = sum(math.prod(shape) for shape in entry["input_sizes"])
            group = entry["process_group"][0]
            return record, f"{entry['profiling_name']} number {number} of process group {group}, on {values:,} values"
    return record, ""


def _connect_store(rank: int, size: int, timeout: timedelta) -> Store:
    host, port = os.environ.get("MASTER_ADDR"), whole_number(os.environ, "MASTER_PORT")
    if not host or port is None:
        missing = "MASTER_PORT" if host else "MASTER_ADDR"
        raise UsageError(f"WORLD_SIZE is {size}, but {missing} is not set. Set it, or use `dtf launch`.")
    # Torch would wait for rank 0 too, but it sleeps for half a second or more between tries.
    own, first = _dial(host, port, rank, timeout.total_seconds()) if rank else ("127.0.0.1", "")
    store: Store = next(rendezvous("env://", rank, size, timeout=timeout))[0]
    # torchrun's store still has the addresses of the attempt before. Each machine counts its own restarts,
    # so only on one machine can that count tell them apart.
    if whole_number(os.environ, "LOCAL_WORLD_SIZE") == size:
        store = PrefixStore(f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    # On rank 0's machine MASTER_ADDR may mean loopback. The last rank knows what it means elsewhere.
    if rank == size - 1:
        store.set("dtf/address of rank 0", first)
    if network.is_loopback(own):
        own = store.get("dtf/address of rank 0").decode()
    export(network.interface_variables(own, os.environ))
    return store


def _dial(host: str, port: int, rank: int, timeout_s: float) -> tuple[str, str]:
    """The addresses at both ends of a connection to rank 0."""
    try:
        sock: socket.socket = retry(lambda patience_s: network.connect(host, port, patience_s), timeout_s)
    except OSError as error:
        raise control.unreachable(rank, f"{host}:{port}", error) from None
    with sock:
        return network.local_address(sock), network.peer_address(sock)


def _stop() -> None:
    control.current().close()
    # After a failure a collective may be pending, and NCCL would wait for that, and for the machine's other ranks.
    if dist.is_initialized() and not is_failing():
        dist.destroy_process_group()
    # Models keep their groups, and so Gloo's threads, alive. One that still needs the interpreter to let go of a
    # tensor would abort the process if it came too late.
    if control.current().size > 1:
        time.sleep(0.05)
