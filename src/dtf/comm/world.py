"""`dtf.init()`: from a launcher's variables to a world of connected ranks."""

import os
import socket
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from dtf.cluster import network
from dtf.cluster.builds import build_of
from dtf.cluster.placement import Placement, find_placement, whole_number
from dtf.cluster.variables import export
from dtf.comm import carried, flight_recorder, generators, group, islands, transport
from dtf.comm.device import choose_backend, choose_device
from dtf.errors import UsageError, require_int
from dtf.launch.bare import meet_other_ranks
from dtf.link import control, flight_records
from dtf.link.door import Door, Invitation
from dtf.link.rounds import ISLAND_RANK, IslandSetup
from dtf.log import get_logger

log = get_logger()


@dataclass(frozen=True)
class World:
    """This process's place in the job. Where islands come and go, `rank` and `size` follow them between steps."""

    #: From 0.
    rank: int
    #: The number of ranks.
    size: int
    #: Its number on its machine.
    local_rank: int
    #: The number of ranks there.
    local_size: int
    #: Where its models and batches go.
    device: torch.device
    #: Such as "nccl" or "gloo".
    backend: str


#: The job's, and that of the ranks which this one reaches directly. They are one unless rounds join islands.
_world: World | None = None
_island: World | None = None
_is_seeded = _is_connecting = False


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
    global _is_seeded
    if seed is not None:
        seed = require_int("seed", seed, 0)
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.benchmark = False
        torch.use_deterministic_algorithms(True)
    if _world is not None and device is not None and torch.device(device).type != _world.device.type:
        log.warning("This process is on %s already, so device=%r has no effect.", _world.device, str(device))
    world = connect(backend, world_size, device)
    if not _is_seeded:
        _is_seeded = True
        generators.seed_unless_seeded()
    if seed is not None:
        generators.seed(seed, world.device)
        generators.mark_parted(False)
    return world


def island() -> World:
    """The world that layouts, meshes and the control plane are of."""
    if _island is None or not _is_seeded:
        init()
    assert _island is not None
    return _island


def is_to_be_carried() -> bool:
    """Whether a script's own `init_process_group` would have to be ours."""
    return ISLAND_RANK in os.environ and _world is None and not _is_connecting


def connect(
    backend: str | None = None, world_size: int | None = None, device: str | torch.device | None = None
) -> World:
    global _world, _island, _is_connecting
    if _world is None:
        setup, _is_connecting = IslandSetup.find() if ISLAND_RANK in os.environ else None, True
        backend = (backend or os.environ.get("DTF_BACKEND", "")).lower() or None
        _world = _island = _connect(backend, world_size, device, setup)
        if setup is not None:
            _world = replace(_island, backend=carried.NAME)
            carried.make_default(islands.start(setup, _world, _island.rank, os.environ))
    return _world


def _connect(
    backend: str | None, world_size: int | None, wanted: str | torch.device | None, setup: IslandSetup | None
) -> World:
    adopted, place = dist.is_initialized(), find_placement(os.environ)
    if setup is not None and place is not None:
        place, world_size = replace(place, rank=_number(ISLAND_RANK, 0), size=setup.seat.ranks), None
    timeout_s = control.patience_s()
    if adopted:
        rank, size, backend = dist.get_rank(), dist.get_world_size(), str(dist.get_backend())
    elif place is None:
        rank, size = 0, _number("WORLD_SIZE", 1)
        if size > 1:
            raise UsageError(f"WORLD_SIZE is {size}, but RANK is not set. Set it, or use `dtf launch`.")
    else:
        rank, size = place.rank, _find_ranks(place, backend, timeout_s)
    if world_size is not None and require_int("world_size", world_size) != size:
        if not adopted and place is None:
            raise UsageError(
                f"world_size={world_size} needs a launcher to start the ranks: dtf launch -n {world_size} SCRIPT.py"
            )
        log.warning("The launcher started %d rank(s), so world_size=%d is ignored.", size, world_size)
    local_rank = _number("LOCAL_RANK", rank) if place is None or place.local_rank is None else place.local_rank
    local_size = (place and place.local_size) or size
    device = choose_device(wanted, backend, local_rank, size)
    if device.type in ("cuda", "xpu"):
        torch.accelerator.set_device_index(device.index)
    if not adopted or backend is None:
        backend = choose_backend(backend, device)
    else:  # A script may have named none, or one for each kind of device.
        backend = dict(it.split(":") for it in dist.get_backend_config().split(",")).get(device.type, backend)
    if place is not None or adopted:  # Loggers and other libraries read these, and only torchrun and dtf set them.
        numbers = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": local_size}
        export({name: str(number) for name, number in numbers.items()})
    traced = backend == "nccl" and not adopted and (local_size < size or "DTF_TRACE_NCCL" in os.environ)
    with transport.nccl_log(traced) as found:
        if not adopted:
            group.start(backend, rank, size, device, timeout_s)
        if size > 1:
            _start_control(rank, size, device, timeout_s, one_machine=bool(place and place.local_size == size))
    group.keep_as_islands()
    if size > 1 and backend in ("nccl", "gloo"):
        flight_records.read = partial(flight_recorder.read, backend)
    if size > 1:
        transport.settle(backend, found)
        over = f" over {' and '.join(transport.in_use)}" if backend == "nccl" and transport.in_use else ""
        log.info("%d ranks%s on %s, with %s%s.", size, " of this island" * bool(setup), device.type, backend, over)
    return World(rank, size, local_rank, local_size, device, backend)


def _find_ranks(place: Placement, backend: str | None, timeout_s: int) -> int:
    """How many there are. Unless MPI connects them, the environment then says where rank 0 is."""
    if place.size != 1 and backend == "mpi":
        return group.mpi_size(place)
    if place.size != 1 and place.launcher != "torchrun":
        export(meet_other_ranks(place, timeout_s))
        return _number("WORLD_SIZE", 1)
    return place.size or 1


def _number(name: str, default: int) -> int:
    value = whole_number(os.environ, name)
    return default if value is None else value


def _start_control(rank: int, size: int, device: torch.device, timeout_s: int, *, one_machine: bool) -> None:
    master = os.environ.get("MASTER_ADDR") or ("127.0.0.1" if one_machine else None)
    via = torch.device("cpu") if device.type == "meta" else device
    is_hosts_first = rank == 0 or _number("LOCAL_RANK", 0) == 0
    versions = {"torch": str(torch.__version__), "dtf": build_of()} if is_hosts_first and not one_machine else {}
    if rank == 0:
        with closing(Door([master] if master else network.own_addresses(os.environ))) as door:
            dist.broadcast_object_list([asdict(door.invitation), versions], 0, device=via)
            control.host(door, size, timeout_s)
    else:
        received: list[Any] = [None, None]
        dist.broadcast_object_list(received, 0, device=via)
        invitation, firsts = Invitation(**received[0]), received[1]
        for name, version in versions.items():
            if firsts.get(name, version) != version:
                get_logger("dtf.init", all_ranks=True).warning(
                    "%s has %s %s, and rank 0 has %s. Such ranks may hang or drift apart. Install one version.",
                    *(socket.gethostname(), name, version, firsts[name]),
                )
        control.join(replace(invitation, addresses=[master]) if master else invitation, rank, size, timeout_s)
