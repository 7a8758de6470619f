"""Where a job runs and who starts it: from the user's flags and this process's surroundings to a `Job`."""

import shutil
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dtf.cluster.allocation import Allocation, find_allocation
from dtf.cluster.devices import find_gpus, wants_no_gpu
from dtf.cluster.hosts import Host, parse_hosts, read_hostfile
from dtf.cluster.mpi import find_mpiexec
from dtf.cluster.placement import MPI_LAUNCHERS, Placement, find_placement
from dtf.cluster.variables import without_added
from dtf.errors import UsageError
from dtf.launch.boards import Board, FixedBoard, board_under
from dtf.launch.command import refuse_launcher
from dtf.launch.driver import drive
from dtf.launch.layout import Share, lay_out
from dtf.launch.plan import Fit, Plan, divide, fit
from dtf.launch.redis_board import RedisBoard, parse_url
from dtf.launch.starters import Starter, is_here, make_starter
from dtf.launch.supervisor import Outcome, supervise
from dtf.log import get_logger

DEFAULT_PORT = 29500


@dataclass(frozen=True)
class Where:
    """The flags that say on which hosts a job runs."""

    total: int | None = None
    nodes: int | None = None
    #: The MIN of --nnodes MIN:MAX, whose MAX is `nodes`.
    fewest: int | None = None
    hosts: str | None = None
    hostfile: Path | None = None
    launcher: str | None = None
    rendezvous: str | None = None
    #: Whether each rank is to be an MPI process.
    mpi: bool = False


@dataclass(frozen=True)
class Job:
    launcher: str
    plan: Plan
    shares: Sequence[Share]
    #: Where this process is the driver.
    starter: Starter | None = None
    one_each: bool = False
    #: Where it is a supervisor itself.
    fit: Fit | None = None
    make_board: Callable[[], Board] | None = None

    @property
    def has_own_terminal(self) -> bool:
        """Whether what this process prints is seen by itself, and not among its twins' under srun or mpiexec."""
        return self.starter is not None or self.launcher not in MPI_LAUNCHERS or not self.plan.node_rank

    def with_arguments(self, *words: str) -> "Job":
        return replace(self, plan=replace(self.plan, command=[*self.plan.command, *words]))

    def run(self) -> Outcome:
        if self.starter is not None:
            return drive(self.plan, self.shares, self.starter, one_each=self.one_each)
        assert self.fit is not None
        return supervise(self.plan, self.fit, self.make_board() if self.make_board and self.plan.nodes > 1 else None)


def prepare(plan: Plan, where: Where) -> Job:
    """Starts nothing but programs that count GPUs or tell a version."""
    named, place, in_rank = _named_hosts(where), find_placement(plan.env), "TORCHELASTIC_RUN_ID" in plan.env
    plan = replace(plan, env=without_added(plan.env))
    by_hand = where.rendezvous or (plan.master_addr and (where.nodes or 1) > 1 and not named and not where.launcher)
    if by_hand:
        if named or where.launcher or where.mpi:
            raise UsageError("Machines that are started one by one take no --hosts, --hostfile, --launcher or --mpi.")
        return _by_hand(plan, where)
    if where.launcher == "local":
        if named:
            raise UsageError("--launcher local and --standalone use this machine alone. Leave out the hosts.")
        return _local(plan, where)
    if place and place.launcher in MPI_LAUNCHERS and not named and not where.launcher:
        return _under(place, plan, where)
    # A launch from inside a rank is that rank's own affair, and must not take the whole allocation.
    allocation = None if in_rank and not where.launcher else find_allocation(plan.env)
    hosts = named or (allocation.hosts if allocation else [Host(socket.gethostname())])
    if not named and not allocation and (where.nodes or 1) > 1:
        return _local(plan, where)
    if where.fewest and where.nodes and where.fewest <= len(hosts):
        where = replace(where, nodes=min(where.nodes, len(hosts)))
    if len(hosts) == 1 and _is_here(hosts[0].name, plan) and not where.launcher and not where.mpi:
        if not named and not allocation:
            return _local(plan, where)
        (share,) = _lay_out(hosts, plan, where, allocation)
        size = replace(plan, per_node=share.ranks) if share.fixed else replace(plan, cpu_ranks=share.cpu_ranks)
        job = _local(size, Where())
        return replace(job, shares=[replace(job.shares[0], host=hosts[0].name)])
    return _driven(plan, where, hosts, allocation)


def _named_hosts(where: Where) -> list[Host]:
    if where.hosts is not None and where.hostfile is not None:
        raise UsageError("--hosts and --hostfile both name the hosts. Leave one out.")
    if where.hostfile is not None:
        return read_hostfile(where.hostfile)
    return [] if where.hosts is None else parse_hosts(where.hosts)


def _is_here(host: str, plan: Plan) -> bool:
    return is_here(host) or host == plan.env.get("SLURMD_NODENAME")


def _local(plan: Plan, where: Where) -> Job:
    if (where.nodes or 1) > 1:
        raise UsageError(
            f"--nnodes {f'{where.fewest}:' * bool(where.fewest)}{where.nodes} needs --master-addr HOST or "
            "--rendezvous URL if you start each machine, or --hosts if dtf should, and no --standalone."
        )
    if where.mpi:
        raise UsageError("--mpi needs mpiexec or srun to start the ranks. Leave out --launcher local.")
    return _supervised("local", divide(_numbered(plan, 1), where.total), None)


def _by_hand(plan: Plan, where: Where) -> Job:
    if where.nodes is None:
        raise UsageError("--rendezvous needs --nnodes M, the number of machines to wait for.")
    plan = divide(replace(_numbered(plan, where.nodes), fewest_nodes=where.fewest), where.total)
    if where.rendezvous:
        if plan.master_addr:
            raise UsageError("--rendezvous finds machine 0 by itself. Leave out --master-addr.")
        address = parse_url(where.rendezvous, plan.env)
        return _supervised("redis", plan, lambda: RedisBoard(address, plan.env, plan.master_port, plan.join_timeout_s))
    advice = (
        "Start the same command on every machine (with --node-rank 0 on the first, if --master-addr is not "
        "its own address), and check the firewalls."
    )
    board = FixedBoard(plan.master_addr or "", [plan.master_port or DEFAULT_PORT], advice=advice)
    return _supervised("static", plan, lambda: board)


def _under(place: Placement, plan: Plan, where: Where) -> Job:
    """srun or mpiexec has started this very command, once or more on each host."""
    if where.fewest not in (None, where.nodes):
        raise UsageError(
            f"Copies of dtf launch that {place.launcher} has started cannot change their number. "
            "With --nnodes MIN:MAX, run dtf launch by itself, or add --rendezvous."
        )
    board, size = (None, 1) if place.size == 1 else board_under(place, plan.env)
    if where.nodes not in (None, size):
        raise UsageError(
            f"--nnodes is {where.nodes}, but {place.launcher} started {size} copies of dtf launch. "
            "Run dtf launch by itself: it starts the other hosts."
        )
    plan = divide(replace(plan, nodes=size, node_rank=place.rank, master_addr=None), where.total)
    return _supervised(place.launcher, plan, None if board is None else lambda: board, place)


def _numbered(plan: Plan, nodes: int) -> Plan:
    if plan.node_rank is not None and plan.node_rank >= nodes:
        raise UsageError(f"--node-rank is {plan.node_rank}, but with --nnodes {nodes} the last is {nodes - 1}.")
    return replace(plan, nodes=nodes)


def _supervised(launcher: str, plan: Plan, board: Callable[[], Board] | None, place: Placement | None = None) -> Job:
    here = fit(plan, place)
    # Other machines' names and sizes are known only once they have joined.
    names = [plan.master_addr if plan.nodes > 1 else None, *[None] * (plan.nodes - 1)]
    if plan.nodes == 1 or plan.node_rank is not None:
        names[plan.node_rank or 0] = socket.gethostname()
    return Job(launcher, plan, [Share(name, len(here.local_ranks)) for name in names], fit=here, make_board=board)


def _lay_out(hosts: Sequence[Host], plan: Plan, where: Where, allocation: Allocation | None) -> list[Share]:
    if wants_no_gpu(plan.env):
        hosts, likely = [replace(host, gpus=None) if host.gpus else host for host in hosts], 0
    else:
        # Where nobody has counted a host's GPUs, it most likely has what this machine has.
        likely = 0 if all(host.gpus or host.slots for host in hosts) else len(find_gpus(plan.env))
        if likely and allocation and allocation.scheduler == "pbs":  # Its job scripts run on one of the hosts.
            hosts = [replace(host, gpus=likely) for host in hosts]
    return lay_out(hosts, plan, total=where.total, nodes=where.nodes, likely_gpus=likely)


def _driven(plan: Plan, where: Where, hosts: Sequence[Host], allocation: Allocation | None) -> Job:
    launcher = where.launcher or _choose_launcher(plan, where, allocation)
    if launcher not in ("srun", "ssh") and "mpi" not in Path(launcher).name and "rterun" not in launcher:
        raise UsageError(f"--launcher takes srun, ssh, local, mpiexec, or the path of an mpiexec, not {launcher!r}.")
    if where.mpi and (launcher == "ssh" or plan.max_restarts):
        raise UsageError(
            "MPI processes are started by mpiexec or srun, and only once. With --mpi, use neither "
            "--launcher ssh nor --max-restarts."
        )
    if plan.node_rank is not None:
        raise UsageError(
            f"{launcher} numbers the hosts here. Leave out --node-rank, or add --nnodes and --master-addr."
        )
    if where.fewest and where.fewest < (where.nodes or 0):
        if where.mpi or launcher not in ("srun", "ssh"):
            raise UsageError("MPI ends a job that loses a host. With --nnodes MIN:MAX use srun or ssh, and no --mpi.")
        plan = replace(plan, fewest_nodes=where.fewest)
    refuse_launcher(plan.command)
    shares = _lay_out(hosts, plan, where, allocation)
    if where.mpi:
        guessed = [share for share, host in zip(shares, hosts, strict=False) if not share.fixed and not host.gpus]
        if guessed and not wants_no_gpu(plan.env) and not all(_is_here(share.host or "", plan) for share in guessed):
            text = "With --mpi, hosts cannot count their GPUs first, so each runs %d rank(s). To choose, give -ppn."
            get_logger().warning(text, guessed[0].ranks)
        shares = [replace(share, fixed=True) for share in shares]
        plan = replace(plan, max_restarts=0)
    counts = {share.host or "": share.ranks if where.mpi else 1 for share in shares}
    starter = make_starter(launcher, counts, plan.env, allocation, elastic=plan.fewest_nodes is not None)
    return Job(launcher, replace(plan, master_addr=None), shares, starter, where.mpi)


def _choose_launcher(plan: Plan, where: Where, allocation: Allocation | None) -> str:
    if allocation and allocation.scheduler == "slurm":
        return "srun"
    mpiexec = find_mpiexec(plan.env)
    if where.mpi or (mpiexec and (allocation or not shutil.which("ssh", path=plan.env.get("PATH")))):
        return mpiexec or "mpiexec"
    return "ssh"
