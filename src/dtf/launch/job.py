"""Where a job runs and who starts it: from the user's flags and this process's surroundings to a `Job`."""

import shutil
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from dtf.cluster.allocation import Allocation, find_allocation
from dtf.cluster.devices import find_gpus, wants_no_gpu
from dtf.cluster.hosts import Host, parse_hosts, read_hostfile
from dtf.cluster.mpi import find_mpiexec
from dtf.cluster.placement import MPI_LAUNCHERS, Placement, find_placement
from dtf.cluster.variables import without_added
from dtf.errors import UsageError
from dtf.launch.agent.supervisor import Outcome
from dtf.launch.backends.base import LaunchBackend, LocalBackend, RemoteBackend
from dtf.launch.backends.mpi import MpiBackend
from dtf.launch.backends.slurm import SlurmBackend
from dtf.launch.backends.ssh import SshBackend
from dtf.launch.command import refuse_launcher
from dtf.launch.layout import NodeSpec, is_here, lay_out
from dtf.launch.plan import LaunchPlan, divide, local_resources
from dtf.launch.rendezvous.discovery import DiscoveryBackend, StaticDiscovery, discovery_under_launcher
from dtf.launch.rendezvous.redis_discovery import RedisDiscovery, parse_url
from dtf.log import get_logger

DEFAULT_PORT = 29500
#: By the value of --launcher.
BACKENDS: dict[str, type[RemoteBackend]] = {"srun": SlurmBackend, "ssh": SshBackend}


@dataclass(frozen=True)
class HostOptions:
    """The flags that say on which hosts a job runs."""

    total: int | None = None
    nodes: int | None = None
    #: The MIN of --nnodes MIN:MAX, whose MAX is `nodes`.
    fewest: int | None = None
    spares: int = 0
    hosts: str | None = None
    hostfile: Path | None = None
    launcher: str | None = None
    rendezvous: str | None = None
    #: Whether each rank is to be an MPI process.
    mpi: bool = False


@dataclass(frozen=True)
class Job:
    """A launch that is ready to run: what to start, on which hosts, and through which backend."""

    launcher: str
    plan: LaunchPlan
    specs: Sequence[NodeSpec]
    backend: LaunchBackend
    #: The hosts that stand by, each with the ranks that it would run.
    spares: Sequence[NodeSpec] = ()

    @property
    def remote_backend(self) -> RemoteBackend | None:
        """The backend, if it starts supervisors through another program. None if this process is a supervisor."""
        return self.backend if isinstance(self.backend, RemoteBackend) else None

    @property
    def has_own_terminal(self) -> bool:
        """Whether this process should print. Of the copies that srun or mpiexec has started, only the first does."""
        return self.remote_backend is not None or self.launcher not in MPI_LAUNCHERS or not self.plan.node_rank

    def with_arguments(self, *words: str) -> "Job":
        """The same job, with `words` added to its command."""
        return replace(self, plan=replace(self.plan, command=[*self.plan.command, *words]))

    def run(self) -> Outcome:
        """Run the job to its end."""
        return self.backend.run(self.plan)


def prepare(plan: LaunchPlan, options: HostOptions) -> Job:
    """Choose a job's hosts and backend. Starts nothing but programs that count GPUs or tell a version."""
    named, place, in_rank = _named_hosts(options), find_placement(plan.env), "TORCHELASTIC_RUN_ID" in plan.env
    plan = replace(plan, env=without_added(plan.env))
    if options.spares:
        return _with_spares(plan, options, named, is_under_launcher=bool(place and place.launcher in MPI_LAUNCHERS))
    meets_at_master = plan.master_addr and (options.nodes or 1) > 1 and not named and not options.launcher
    if options.rendezvous or meets_at_master:
        if named or options.launcher or options.mpi:
            raise UsageError("Machines that are started one by one take no --hosts, --hostfile, --launcher or --mpi.")
        return _by_hand(plan, options)
    if options.launcher == "local":
        if named:
            raise UsageError("--launcher local and --standalone use this machine alone. Leave out the hosts.")
        return _local(plan, options)
    if place and place.launcher in MPI_LAUNCHERS and not named and not options.launcher:
        return _under(place, plan, options)
    # A launch from inside a rank is that rank's own affair, and must not take the whole allocation.
    allocation = None if in_rank and not options.launcher else find_allocation(plan.env)
    hosts = named or (allocation.hosts if allocation else [Host(socket.gethostname())])
    if not named and not allocation and (options.nodes or 1) > 1:
        return _local(plan, options)
    if options.fewest and options.nodes and options.fewest <= len(hosts):
        options = replace(options, nodes=min(options.nodes, len(hosts)))
    if len(hosts) == 1 and _is_here(hosts[0].name, plan) and not options.launcher and not options.mpi:
        if not named and not allocation:
            return _local(plan, options)
        (spec,) = _lay_out(hosts, plan, options, allocation)
        size = replace(plan, per_node=spec.ranks) if spec.fixed else replace(plan, cpu_ranks=spec.cpu_ranks)
        job = _local(size, HostOptions())
        return replace(job, specs=[replace(job.specs[0], host=hosts[0].name)])
    return _driven(plan, options, hosts, allocation)


def _with_spares(plan: LaunchPlan, options: HostOptions, named: Sequence[Host], *, is_under_launcher: bool) -> Job:
    """A job whose last hosts stand by."""
    if options.rendezvous or (plan.master_addr and not named and not options.launcher):
        raise UsageError(
            "--spare-hosts is for hosts that dtf starts. If you start each machine, give --nnodes M:M, and start more "
            "than M."
        )
    if options.launcher == "local" or (is_under_launcher and not named and not options.launcher):
        raise UsageError(
            "With --spare-hosts, dtf starts the hosts itself. Run it without srun, mpiexec or --launcher local."
        )
    allocation = find_allocation(plan.env)
    # The job cannot outlive the host that runs this process, so within an allocation that is the last to get ranks.
    hosts = named or sorted(allocation.hosts if allocation else [], key=lambda host: _is_here(host.name, plan))
    room, needed = len(hosts) - options.spares, options.fewest or options.nodes or 1
    if room < needed:
        raise UsageError(
            f"The job needs {needed} host(s) and {options.spares} more for --spare-hosts, but has {len(hosts) or 1}. "
            "Name more with --hosts, or ask the scheduler for more."
        )
    if options.nodes:
        options = replace(options, nodes=min(options.nodes, room))
    return _driven(plan, options, hosts, allocation)


def _lay_out_with_spares(
    hosts: Sequence[Host], plan: LaunchPlan, options: HostOptions, allocation: Allocation | None
) -> list[NodeSpec]:
    """The hosts that start with ranks, and then the spares, each with as many ranks as those."""
    specs = _lay_out(hosts[: -options.spares], plan, options, allocation)
    if other := next((spec for spec in specs if replace(spec, host=specs[0].host) != specs[0]), None):
        raise UsageError(
            f"With --spare-hosts every host needs as many ranks, but {specs[0].host} would run {specs[0].ranks} and "
            f"{other.host} {other.ranks}. Give -ppn, and an -n that it divides."
        )
    spares = hosts[len(specs) : len(specs) + options.spares]
    return [*specs, *(replace(specs[0], host=host.name) for host in spares)]


def _named_hosts(options: HostOptions) -> list[Host]:
    if options.hosts is not None and options.hostfile is not None:
        raise UsageError("--hosts and --hostfile both name the hosts. Leave one out.")
    if options.hostfile is not None:
        return read_hostfile(options.hostfile)
    return [] if options.hosts is None else parse_hosts(options.hosts)


def _is_here(host: str, plan: LaunchPlan) -> bool:
    return is_here(host) or host == plan.env.get("SLURMD_NODENAME")


def _local(plan: LaunchPlan, options: HostOptions) -> Job:
    if (options.nodes or 1) > 1:
        size = f"{options.fewest}:{options.nodes}" if options.fewest else options.nodes
        raise UsageError(
            f"--nnodes {size} needs --master-addr HOST or "
            "--rendezvous URL if you start each machine, or --hosts if dtf should, and no --standalone."
        )
    if options.mpi:
        raise UsageError("--mpi needs mpiexec or srun to start the ranks. Leave out --launcher local.")
    return _supervised("local", divide(_numbered(plan, 1), options.total), None)


def _by_hand(plan: LaunchPlan, options: HostOptions) -> Job:
    """The user runs `dtf launch` on each machine."""
    if options.nodes is None:
        raise UsageError("--rendezvous needs --nnodes M, the number of machines to wait for.")
    plan = divide(replace(_numbered(plan, options.nodes), fewest_nodes=options.fewest), options.total)
    if options.rendezvous:
        if plan.master_addr:
            raise UsageError("--rendezvous finds machine 0 by itself. Leave out --master-addr.")
        address = parse_url(options.rendezvous, plan.env)
        redis = partial(RedisDiscovery, address, plan.env, plan.master_port, plan.join_timeout_s, plan.folders)
        return _supervised("redis", plan, redis)
    advice = (
        "Start the same command on every machine (with --node-rank 0 on the first, if --master-addr is not "
        "its own address), and check the firewalls."
    )
    port = plan.master_port or DEFAULT_PORT
    discovery = StaticDiscovery(plan.master_addr or "", [port], advice=advice, places=plan.folders)
    return _supervised("static", plan, lambda: discovery)


def _under(place: Placement, plan: LaunchPlan, options: HostOptions) -> Job:
    """srun or mpiexec has started this very command, once or more on each host."""
    if options.fewest not in (None, options.nodes):
        raise UsageError(
            f"Copies of dtf launch that {place.launcher} has started cannot change their number. "
            "With --nnodes MIN:MAX, run dtf launch by itself, or add --rendezvous."
        )
    discovery, size = (None, 1) if place.size == 1 else discovery_under_launcher(place, plan.env, plan.folders)
    if options.nodes not in (None, size):
        raise UsageError(
            f"--nnodes is {options.nodes}, but {place.launcher} started {size} copies of dtf launch. "
            "Run dtf launch by itself: it starts the other hosts."
        )
    plan = divide(replace(plan, nodes=size, node_rank=place.rank, master_addr=None), options.total)
    return _supervised(place.launcher, plan, None if discovery is None else lambda: discovery, place)


def _numbered(plan: LaunchPlan, nodes: int) -> LaunchPlan:
    if plan.node_rank is not None and plan.node_rank >= nodes:
        raise UsageError(f"--node-rank is {plan.node_rank}, but with --nnodes {nodes} the last is {nodes - 1}.")
    return replace(plan, nodes=nodes)


def _supervised(
    launcher: str, plan: LaunchPlan, discovery: Callable[[], DiscoveryBackend] | None, place: Placement | None = None
) -> Job:
    here = local_resources(plan, place)
    # Other machines' names and sizes are known only once they have joined.
    names = [plan.master_addr if plan.nodes > 1 else None, *[None] * (plan.nodes - 1)]
    if plan.nodes == 1 or plan.node_rank is not None:
        names[plan.node_rank or 0] = socket.gethostname()
    return Job(launcher, plan, [NodeSpec(name, len(here.local_ranks)) for name in names], LocalBackend(here, discovery))


def _lay_out(
    hosts: Sequence[Host], plan: LaunchPlan, options: HostOptions, allocation: Allocation | None
) -> list[NodeSpec]:
    if wants_no_gpu(plan.env):
        hosts, likely = [replace(host, gpus=None) if host.gpus else host for host in hosts], 0
    else:
        # Where nobody has counted a host's GPUs, it most likely has what this machine has.
        likely = 0 if all(host.gpus or host.slots for host in hosts) else len(find_gpus(plan.env))
        if likely and allocation and allocation.scheduler == "pbs":  # Its job scripts run on one of the hosts.
            hosts = [replace(host, gpus=likely) for host in hosts]
    return lay_out(hosts, plan, total=options.total, nodes=options.nodes, likely_gpus=likely)


def _driven(plan: LaunchPlan, options: HostOptions, hosts: Sequence[Host], allocation: Allocation | None) -> Job:
    """This process starts a supervisor on each of `hosts`."""
    launcher = options.launcher or _default_launcher(plan.env, allocation, options)
    backend = _find_backend(launcher)
    if options.mpi and (not backend.supports_mpi or plan.max_restarts):
        raise UsageError(
            "MPI processes are started by mpiexec or srun, and only once. With --mpi, use neither "
            "--launcher ssh nor --max-restarts."
        )
    if plan.node_rank is not None:
        raise UsageError(
            f"{launcher} numbers the hosts here. Leave out --node-rank, or add --nnodes and --master-addr."
        )
    if options.fewest and options.fewest < (options.nodes or 0):
        if options.mpi or not backend.supports_elastic:
            raise UsageError("MPI ends a job that loses a host. With --nnodes MIN:MAX use srun or ssh, and no --mpi.")
        plan = replace(plan, fewest_nodes=options.fewest)
    refuse_launcher(plan.command)
    if options.spares:
        if options.mpi or not backend.supports_elastic:
            raise UsageError("MPI ends a job that loses a host. With --spare-hosts use srun or ssh, and no --mpi.")
        specs = _lay_out_with_spares(hosts, plan, options, allocation)
        nodes = len(specs) - options.spares
        plan = replace(plan, fewest_nodes=min(options.fewest or nodes, nodes), spare_hosts=options.spares)
    else:
        specs = _lay_out(hosts, plan, options, allocation)
    if options.mpi:
        guessed = [spec for spec, host in zip(specs, hosts, strict=False) if not spec.fixed and not host.gpus]
        if guessed and not wants_no_gpu(plan.env) and not all(_is_here(spec.host or "", plan) for spec in guessed):
            text = "With --mpi, hosts cannot count their GPUs first, so each runs %d rank(s). To choose, give -ppn."
            get_logger().warning(text, guessed[0].ranks)
        specs = [replace(spec, fixed=True) for spec in specs]
        plan = replace(plan, max_restarts=0)
    plan = replace(plan, master_addr=None)
    nodes = len(specs) - options.spares
    return Job(
        launcher, plan, specs[:nodes], backend(launcher, plan, specs, allocation, mpi=options.mpi), specs[nodes:]
    )


def _find_backend(launcher: str) -> type[RemoteBackend]:
    """The backend that a value of --launcher names."""
    if launcher in BACKENDS:
        return BACKENDS[launcher]
    if "mpi" in Path(launcher).name or "rterun" in launcher:  # It has many names, and may be given as a path.
        return MpiBackend
    raise UsageError(f"--launcher takes srun, ssh, local, mpiexec, or the path of an mpiexec, not {launcher!r}.")


def _default_launcher(env: Mapping[str, str], allocation: Allocation | None, options: HostOptions) -> str:
    """The value of --launcher where the user gives none."""
    if allocation and allocation.scheduler == "slurm":
        return "srun"
    mpiexec = None if options.spares else find_mpiexec(env)
    if options.mpi or (mpiexec and (allocation or not shutil.which("ssh", path=env.get("PATH")))):
        return mpiexec or "mpiexec"
    return "ssh"
