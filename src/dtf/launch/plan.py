"""From what the user asked for to what this machine will run. Nothing here starts a rank."""

import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from dtf.cluster.allocation import task_owns_gpus
from dtf.cluster.cores import allowed_cores, cores_near, count_cores
from dtf.cluster.devices import find_gpus
from dtf.cluster.placement import Placement
from dtf.errors import UsageError
from dtf.launch.rendezvous.secret import job_folders


@dataclass(frozen=True)
class LaunchPlan:
    """One machine's part of a job. All of it can be written as JSON, to be sent to that machine."""

    command: Sequence[str]
    program: str
    #: The ranks to run here: a number, or gpu, xpu, cpu or auto. None is one for each GPU, or else `cpu_ranks`.
    per_node: int | str | None = None
    cpu_ranks: int = 1
    oversubscribe: bool = False
    bind: bool = True
    require_rdma: bool = False
    nodes: int = 1
    #: In an elastic job, whose `nodes` is the most.
    fewest_nodes: int | None = None
    #: Further hosts, which stand by to replace one of the `nodes`. They make the job elastic.
    spare_hosts: int = 0
    node_rank: int | None = None
    #: Only where the user named one.
    master_addr: str | None = None
    master_port: int | None = None
    local_addr: str | None = None
    job_id: str | None = None
    role: str = "default"
    #: None leaves it to whether the script resumes by itself.
    max_restarts: int | None = 0
    #: Whether restarted ranks may be forked from the fork server.
    warm: bool = True
    profile: bool = False
    #: Whether the job has a run's directory at all.
    keeps_logs: bool = True
    run_dir: str | None = None
    resume: bool = False
    resume_from: str | None = None
    fresh: Sequence[str] = ()
    log_dir: str | None = None
    #: For "stdout" and "stderr", the local ranks whose lines go to the logs alone.
    hidden: Mapping[str, Sequence[int]] = field(default_factory=dict)
    prefix: bool = False
    #: Whether rank 0 gets the supervisor's stdin.
    keyboard: bool = True
    join_timeout_s: float = 600.0
    #: How long ranks that have had a signal may go without progress in a save.
    shutdown_timeout_s: float = 30.0
    #: The least time without progress in which a job counts as hung. With 0 it never does.
    hang_timeout_s: float = 30.0
    #: How long a link between two machines may be dead before that ends a job that is not elastic.
    link_timeout_s: float = 30.0
    #: The scheduler's name and the job's id, if the job is to save and stop ahead of its time limit.
    batch_job: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))

    @property
    def is_elastic(self) -> bool:
        return self.fewest_nodes is not None and self.nodes + self.spare_hosts > 1

    @property
    def folders(self) -> list[Path]:
        """The folders that the job names, which its machines may share."""
        return job_folders(self.command, self.run_dir, self.log_dir)


@dataclass(frozen=True)
class LocalResources:
    """The ranks, GPUs and cores that a plan gets on this machine."""

    #: This supervisor's ranks: all of the machine's, unless a launcher has started a supervisor for each.
    local_ranks: range
    local_size: int
    gpus: int = 0
    #: For each local rank, the cores to bind it to. Empty if ranks are not bound.
    cores: Sequence[Sequence[int]] = ()
    #: Whether the one rank takes the supervisor's place among its launcher's MPI processes.
    is_mpi_process: bool = False
    #: How many supervisors the launcher has started on this machine.
    supervisors: int = 1

    @property
    def shares_gpus(self) -> bool:
        return 0 < self.gpus < self.local_size


def local_resources(plan: LaunchPlan, place: Placement | None = None) -> LocalResources:
    """Work out this machine's ranks, GPUs and cores. `place` is the supervisor's own, if srun or mpiexec started it."""
    gpus = find_gpus(plan.env, strict=not isinstance(plan.per_node, int))
    supervisors = (place and place.local_size) or 1
    own_gpus = place and place.launcher == "srun" and not plan.oversubscribe and task_owns_gpus(plan.env, len(gpus))
    if place and supervisors > 1 and plan.per_node in (None, 1) and not own_gpus:
        size = users = supervisors
        local_ranks = range(place.local_rank or 0, (place.local_rank or 0) + 1)
    else:
        size = _count(plan, len(gpus))
        local_ranks, users = range(size), size * (1 if own_gpus else supervisors)
    if 0 < len(gpus) < users and not plan.oversubscribe:
        raise UsageError(
            f"{users} ranks were asked for, but {socket.gethostname()} has {len(gpus)} visible GPU(s). "
            "Ask for fewer, add --oversubscribe to share GPUs, or set TORCH_DEVICE=cpu."
        )
    if gpus and users > size:
        raise UsageError(
            f"{supervisors} copies of dtf launch on {socket.gethostname()} would all use the same GPUs. "
            "Start one on each host, or leave out -ppn."
        )
    near = cores_near([gpus[rank % len(gpus)] for rank in range(size)], allowed_cores()) if gpus and plan.bind else []
    is_mpi_process = bool(place) and len(local_ranks) == 1
    return LocalResources(local_ranks, size, len(gpus), [sorted(cores) for cores in near], is_mpi_process, supervisors)


def _count(plan: LaunchPlan, gpus: int) -> int:
    if not isinstance(plan.per_node, str):
        return plan.per_node or gpus or plan.cpu_ranks
    if plan.per_node in ("gpu", "xpu") and not gpus:
        raise UsageError(
            f"--nproc-per-node is {plan.per_node}, but no GPU is visible on {socket.gethostname()}. "
            "Give a number to run on the CPU."
        )
    return gpus if gpus and plan.per_node != "cpu" else count_cores()


def divide(plan: LaunchPlan, total: int | None) -> LaunchPlan:
    """`plan` with the `total` ranks of -n divided evenly among its machines, whose sizes are not known yet."""
    if total is None:
        return plan
    if plan.fewest_nodes not in (None, plan.nodes):
        raise UsageError("A job that changes size has no -n. Give each machine's ranks with -ppn.")
    if plan.per_node is not None and total != (ranks := len(local_resources(plan).local_ranks)) * plan.nodes:
        raise UsageError(
            f"-n {total} is not {ranks} ranks on each of {plan.nodes} machine(s). "
            "Leave out -n or -ppn, or set --nnodes."
        )
    if total % plan.nodes:
        raise UsageError(f"-n {total} does not divide among {plan.nodes} machines. Give each its own -ppn instead.")
    return replace(plan, per_node=total // plan.nodes)
