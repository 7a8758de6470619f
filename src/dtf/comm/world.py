"""`dtf.init()`: from a launcher's variables to a world of connected ranks."""

import os
import socket
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib import import_module

import torch
import torch.distributed as dist

from dtf.cluster import network
from dtf.cluster.builds import build_of
from dtf.cluster.placement import Placement, find_placement, whole_number
from dtf.cluster.variables import export
from dtf.comm import generators, group, messages, transport
from dtf.comm.coordinator import Coordinator
from dtf.comm.device import choose_backend, choose_device
from dtf.comm.plugin import dtf_plugin
from dtf.errors import UsageError, require_int
from dtf.launch.recovery import flight_records
from dtf.launch.rendezvous.secret import RANK_SECRET
from dtf.launch.rendezvous.static import rendezvous_variables
from dtf.log import get_logger
from dtf.rpc import control
from dtf.rpc.channel import ISLAND_RANK
from dtf.rpc.island import IslandSetup
from dtf.rpc.listener import Endpoint, Listener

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


#: The ranks that this one reaches directly. They are the coordinator's whole `world` unless rounds join islands.
_island: World | None = None
_coordinator: Coordinator | None = None
_is_seeded = _began_connecting = False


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
    if _island is not None and device is not None and torch.device(device).type != _island.device.type:
        log.warning("This process is on %s already, so device=%r has no effect.", _island.device, str(device))
    world = connect(backend, world_size, device)
    if not _is_seeded:
        _is_seeded = True
        generators.seed_unless_seeded()
    if seed is not None:
        generators.seed(seed, world.device)
        generators.mark_seeded_per_rank(False)
    return world


def island() -> World:
    """The ranks that this one reaches directly, which layouts, meshes and the control plane span."""
    if _island is None or not _is_seeded:
        init()
    assert _island is not None
    return _island


def coordinator() -> Coordinator:
    """The object through which training deals with the whole job."""
    if _coordinator is None or not _is_seeded:
        init()
    assert _coordinator is not None
    return _coordinator


def awaits_rounds() -> bool:
    """Whether the job has rounds and is not connected yet, so that `connect` must replace `init_process_group`."""
    return ISLAND_RANK in os.environ and not _began_connecting


def connect(
    backend: str | None = None, world_size: int | None = None, device: str | torch.device | None = None
) -> World:
    """Connect the ranks, unless they are connected. This alone chooses between a cluster and rounds."""
    global _island, _coordinator, _began_connecting
    if _coordinator is None:
        _began_connecting = True
        setup = IslandSetup.find() if ISLAND_RANK in os.environ else None
        backend = (backend or os.environ.get("DTF_BACKEND", "")).lower() or None
        _island = _connect(backend, world_size, device, setup)
        if setup is None:
            _coordinator = Coordinator(_island)
        else:  # By name, since wan is built on everything else, and most jobs need none of it.
            _coordinator = import_module("dtf.wan.coordinator").WanCoordinator(_island, setup)
    return _coordinator.world


def _connect(
    backend: str | None, world_size: int | None, wanted: str | torch.device | None, setup: IslandSetup | None
) -> World:
    """Connect the ranks that reach each other directly, or adopt the process group that the script has made."""
    adopted, place = dist.is_initialized(), find_placement(os.environ)
    if setup is not None and place is not None:
        place, world_size = replace(place, rank=_env_int(ISLAND_RANK, 0), size=setup.seat.ranks), None
    timeout_s = control.patience_s()
    if adopted:
        rank, size, backend = dist.get_rank(), dist.get_world_size(), str(dist.get_backend())
    elif place is None:
        rank, size = 0, _env_int("WORLD_SIZE", 1)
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
    local_rank = _env_int("LOCAL_RANK", rank) if place is None or place.local_rank is None else place.local_rank
    local_size = (place and place.local_size) or size
    device = choose_device(wanted, backend, local_rank, size)
    if device.type in ("cuda", "xpu"):
        torch.accelerator.set_device_index(device.index)
    if not adopted or backend is None:
        backend = choose_backend(backend, device)
    else:  # A script may have named none, or one for each kind of device.
        backend = dict(pair.split(":") for pair in dist.get_backend_config().split(",")).get(device.type, backend)
    if place is not None or adopted:  # Loggers and other libraries read these, and only torchrun and dtf set them.
        numbers = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": local_size}
        export({name: str(number) for name, number in numbers.items()})
    traced = backend == "nccl" and not adopted and (local_size < size or "DTF_TRACE_NCCL" in os.environ)
    one_machine = size == 1 or bool(place and place.local_size == size)
    with transport.nccl_log(traced) as found:
        if not adopted:
            _limit_listening(one_machine=one_machine)
            group.start(backend, rank, size, device, timeout_s)
        if size > 1:
            _start_control(rank, size, device, timeout_s, one_machine=one_machine)
    group.remember_island_group()
    if size > 1:
        if backend in ("nccl", "gloo"):
            flight_records.read = partial(group.read_flight_recorder, backend)
        transport.settle(backend, found)
        over = f" over {' and '.join(transport.in_use)}" if backend == "nccl" and transport.in_use else ""
        log.info("%d ranks%s on %s, with %s%s.", size, " of this island" if setup else "", device.type, backend, over)
    return World(rank, size, local_rank, local_size, device, backend)


def _find_ranks(place: Placement, backend: str | None, timeout_s: int) -> int:
    """How many there are. Unless MPI connects them, the environment then says where rank 0 is."""
    if place.size != 1 and backend == "mpi":
        return group.mpi_size(place)
    if place.size != 1 and place.launcher != "torchrun":
        export(rendezvous_variables(place, timeout_s))
        return _env_int("WORLD_SIZE", 1)
    return place.size or 1


def _limit_listening(*, one_machine: bool) -> None:
    """Bind torch's store to MASTER_ADDR, and keep a job on one machine on loopback."""
    dtf_plugin.bind_stores()
    if one_machine:
        export(network.interface_variables(network.LOOPBACK, os.environ))
        # torchrun's agent has started its store already, perhaps on another machine.
        if "MASTER_ADDR" in os.environ and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            export({"MASTER_ADDR": network.LOOPBACK})


def _env_int(name: str, default: int) -> int:
    value = whole_number(os.environ, name)
    return default if value is None else value


def _start_control(rank: int, size: int, device: torch.device, timeout_s: int, *, one_machine: bool) -> None:
    """Connect the ranks' control plane, and warn of machines with another torch or dtf."""
    master = network.LOOPBACK if one_machine else os.environ.get("MASTER_ADDR")
    via = torch.device("cpu") if device.type == "meta" else device
    is_hosts_first = rank == 0 or _env_int("LOCAL_RANK", 0) == 0
    versions = {"torch": str(torch.__version__), "dtf": build_of()} if is_hosts_first and not one_machine else {}
    secret = os.environ.get(RANK_SECRET, "")
    if rank == 0:
        with closing(Listener([master] if master else network.own_addresses(os.environ), secret=secret)) as listener:
            # Gloo and NCCL do not encrypt, so a secret travels only where no launcher has given the ranks one.
            endpoint = replace(listener.endpoint, secret="") if secret else listener.endpoint
            messages.broadcast([asdict(endpoint), versions], 0, None, via)
            control.host(listener, size, timeout_s)
    else:
        fields, versions_of_rank_0 = messages.broadcast(None, 0, None, via)
        endpoint = replace(Endpoint(**fields), secret=fields["secret"] or secret)
        for name, version in versions.items():
            if versions_of_rank_0.get(name, version) != version:
                get_logger("dtf.init", all_ranks=True).warning(
                    "%s has %s %s, and rank 0 has %s. Such ranks may hang or drift apart. Install one version.",
                    *(socket.gethostname(), name, version, versions_of_rank_0[name]),
                )
        control.join(replace(endpoint, addresses=[master]) if master else endpoint, rank, size, timeout_s)
