"""`dtf.jax.init()`: from a launcher's variables to connected JAX processes."""

import atexit
import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass

import jax

from dtf.cluster import network
from dtf.cluster.devices import find_gpus, wants_no_gpu
from dtf.cluster.ending import is_failing
from dtf.cluster.mpi import finish_mpi
from dtf.cluster.placement import Placement, find_placement, whole_number
from dtf.cluster.variables import export
from dtf.errors import UsageError
from dtf.jax import compat
from dtf.launch.rendezvous.static import rendezvous_among_ranks
from dtf.log import get_logger
from dtf.rpc import control
from dtf.rpc.channel import ISLAND_RANK
from dtf.rpc.listener import retry

#: dtf finds a lost rank itself, and a rank that has finished early is not lost.
_HEARTBEAT_S = 10**8
#: How long the first process waits for the others to end. Out of a step it has probably failed, and they wait for it.
_OUTLAST_S, _OUTLAST_FROM_A_STEP_S = 300, 5

log = get_logger()


@dataclass(frozen=True)
class World:
    """This process's place in the job. Its devices are `jax.local_devices()`."""

    #: From 0.
    rank: int
    #: The number of ranks.
    size: int
    #: Its number on its machine.
    local_rank: int
    #: The number of ranks there.
    local_size: int


#: Whether the script is inside a step. A process that exits there waits less for the others.
is_in_step = False
_world: World | None = None
_connections = ExitStack()


def init() -> World:
    """Choose this process's devices, and connect it to the others. Call it before JAX makes any array."""
    global _world
    if _world is None:
        if ISLAND_RANK in os.environ:
            raise UsageError("JAX cannot train across a pool's islands. Submit it with --one-island.")
        if wants_no_gpu(os.environ) and not compat.has_started():
            jax.config.update("jax_platforms", "cpu")
        place = find_placement(os.environ)
        if place is None and (size := whole_number(os.environ, "WORLD_SIZE") or 1) > 1:
            raise UsageError(f"WORLD_SIZE is {size}, but RANK is not set. Set it, or use `dtf launch`.")
        _world = World(0, 1, 0, 1) if place is None or place.size == 1 else _connect(place)
        if (
            "JAX_PLATFORMS" not in os.environ
            and _world.size > 1
            and jax.default_backend() == "cpu"
            and find_gpus(os.environ)
        ):
            log.warning("There are GPUs, but this JAX uses the CPU. Install its build for them, as 'jax[cuda12]'.")
    return _world


def choose_gpus(count: int, local_rank: int, local_size: int, env: Mapping[str, str]) -> list[int] | None:
    """The GPUs for this process, among the `count` that it sees. A machine's only process has them all."""
    if count == 0:
        return None
    if count == 1 or env.get("DTF_SHARES_GPUS"):  # With --gpus-per-task, each sees only its own.
        return [local_rank % count]
    if local_size > count:
        raise UsageError(f"{local_size} ranks cannot share {count} GPUs. Start fewer, or `dtf launch --oversubscribe`.")
    # dtf launch starts a rank for each GPU that it is to use.
    return list(range(count)) if local_size == 1 and "DTF_CHANNEL" not in env else [local_rank]


def _connect(place: Placement) -> World:
    if compat.has_started() or jax.distributed.is_initialized():
        raise UsageError("JAX has started already. Call dtf.jax.init() first, and not jax.distributed.initialize().")
    timeout_s = control.patience_s()
    seat = _connections.enter_context(rendezvous_among_ranks(place, timeout_s))
    control.adopt(place.rank, seat.nodes, seat.peers, timeout_s)
    hosts = control.current().gather_and_broadcast("the start of JAX", os.uname().nodename)
    local_rank = hosts[: place.rank].count(hosts[place.rank]) if place.local_rank is None else place.local_rank
    world = World(place.rank, seat.nodes, local_rank, place.local_size or hosts.count(hosts[place.rank]))
    export(network.interface_variables(seat.address, os.environ))
    if os.environ.get("DTF_SHARES_GPUS"):
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if world.rank:  # JAX would wait too, but for a second or more between tries.
        retry(lambda patience_s: network.connect(seat.master, seat.port, patience_s), timeout_s).close()
    address = f"[{seat.master}]:{seat.port}" if ":" in seat.master else f"{seat.master}:{seat.port}"
    has_own_choice = "JAX_LOCAL_DEVICE_IDS" in os.environ
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM for itself.
    jax.distributed.initialize(
        address,
        world.size,
        world.rank,
        None if has_own_choice else choose_gpus(len(find_gpus(os.environ)), local_rank, world.local_size, os.environ),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        initialization_timeout=timeout_s,
        heartbeat_timeout_seconds=_HEARTBEAT_S,
    )
    atexit.register(_leave)
    if interface := os.environ.get("GLOO_SOCKET_IFNAME"):
        compat.use_interface(interface.partition(",")[0])
    log.info("%d JAX processes, with %d %s device(s).", world.size, jax.device_count(), jax.default_backend())
    return world


def _leave() -> None:
    compat.skip_shutdown_barrier()
    finish_mpi()
    # JAX aborts a process that outlives the first, even while it exits, which would replace its exit code.
    timeout_s = _OUTLAST_FROM_A_STEP_S if is_in_step else _OUTLAST_S
    control.current().wait_for_ranks_to_exit(timeout_s, only_leavers=is_failing())
    _connections.close()
