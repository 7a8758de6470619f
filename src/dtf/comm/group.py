"""Starting and stopping the process group of an island, which most jobs have only one of."""

import atexit
import os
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
from dtf.errors import UsageError
from dtf.link import control
from dtf.link.door import retry

_of_island: Any = None


def keep_as_islands() -> None:
    global _of_island
    _of_island = dist.group.WORLD


def of_island() -> Any:
    """The group of this rank's island: torch's default one, unless a group that rounds carry has taken its place."""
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
