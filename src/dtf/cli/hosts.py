"""The flags that say where a job runs, and making and running that job, for every command that starts one."""

import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, NoReturn

import click

from dtf.cli import torchrun
from dtf.cli.common import COUNT, option, options
from dtf.errors import DtfError, UsageError

if TYPE_CHECKING:
    from dtf.launch.job import Job
    from dtf.launch.plan import LaunchPlan

rank_options = options(
    option("-n", "total", type=COUNT, metavar="N", help="Ranks in all. Default: one for each GPU."),
    option("-ppn", "--nproc-per-node", "per_node", env="PET", metavar="K", help="Ranks on each host, or gpu or cpu."),
    option("--oversubscribe", is_flag=True, help="Let several ranks share a GPU."),
    option("--mpi/--no-mpi", env="DTF", default=None, help='Make each rank an MPI process, for backend="mpi".'),
    option("--require-rdma", env="DTF", is_flag=True, help="Fail rather than use TCP between hosts."),
)
host_options = options(
    option("--hosts", env="DTF", metavar="A,B", help="The hosts to use. Default: the allocation's, or this one."),
    option("--hostfile", env="DTF", type=click.Path(path_type=Path), metavar="FILE", help="The same, one a line."),
    option("--launcher", env="DTF", metavar="NAME", help="What starts them: srun, mpiexec, ssh or local."),
    option("--nnodes", env="DTF PET", metavar="M", help="The number of hosts, or MIN:MAX for an elastic job."),
    option("--rendezvous", env="DTF", metavar="URL", help="You start each host; they meet at redis://HOST:6379/JOB."),
    option("--master-addr", env="PET", metavar="HOST", help="You start each host; they meet at this one."),
    option("--master-port", env="PET", type=click.IntRange(0, 65535), metavar="PORT", help="Default there: 29500."),
    option("--node-rank", env="DTF PET", type=click.IntRange(min=0), metavar="I", help="Default: they choose."),
    option("--join-timeout", env="DTF", type=COUNT, metavar="SECONDS", help="How long hosts wait for each other."),
    torchrun.rendezvous_options,
)
profile_option = option("--profile", is_flag=True, help="Trace a few steps of a Run, and say where their time goes.")
_NO_RANK_FLAGS = {"total": None, "per_node": None, "oversubscribe": False, "mpi": False, "require_rdma": False}


def make_job(plan: "LaunchPlan", given: dict[str, object]) -> "Job":
    """The job that runs `plan` where the flags of `host_options` and `rank_options` say."""
    from dataclasses import replace

    from dtf.launch.job import HostOptions, prepare

    flags = SimpleNamespace(**{**_NO_RANK_FLAGS, **given})
    if flags.rdzv_backend not in (None, "static", "c10d"):
        raise UsageError(f"dtf has no {flags.rdzv_backend} rendezvous. Use c10d or static, or --rendezvous with Redis.")
    address, port = flags.master_addr, flags.master_port
    if flags.rdzv_endpoint:
        address, endpoint_port = torchrun.parse_endpoint(flags.rdzv_endpoint)
        port = endpoint_port or port
    plan = replace(
        plan,
        per_node=_parse_per_node(flags.per_node) or plan.per_node,
        oversubscribe=flags.oversubscribe,
        require_rdma=flags.require_rdma,
        node_rank=flags.node_rank,
        master_addr=address,
        master_port=port,
        job_id=flags.rdzv_id,
        join_timeout_s=flags.join_timeout or torchrun.parse_join_timeout(flags.rdzv_conf or "") or plan.join_timeout_s,
    )
    source = click.get_current_context().get_parameter_source
    if flags.hosts and flags.hostfile and source("hosts") != source("hostfile"):  # A flag wins over a variable.
        setattr(flags, "hosts" if source("hosts") == click.core.ParameterSource.ENVIRONMENT else "hostfile", None)
    fewest, nodes = torchrun.parse_nodes(flags.nnodes)
    where = HostOptions(
        total=flags.total,
        nodes=nodes,
        fewest=fewest,
        spares=vars(flags).get("spare_hosts", 0),
        hosts=flags.hosts,
        hostfile=flags.hostfile,
        launcher="local" if flags.standalone else flags.launcher,
        rendezvous=flags.rendezvous,
        mpi=_site_wants_mpi(flags) if flags.mpi is None else flags.mpi,
    )
    return prepare(plan, where)


def run_job(job: "Job", *, requeues: bool = False) -> NoReturn:
    """Runs a job, reports any failure, and exits with the job's code. With `requeues`, Slurm may run it again."""
    from dtf.log import get_logger

    outcome = job.run()
    code = 128 + outcome.signal if outcome.signal else 0
    if outcome.failure is not None and not (outcome.signal and outcome.failure.secondary):
        code = outcome.failure.code
        if job.has_own_terminal:
            get_logger().error("%s", outcome.report())
    if outcome.unfinished and requeues and job.has_own_terminal:
        _requeue(job.plan.batch_job[1])
    sys.exit(os.EX_TEMPFAIL if outcome.unfinished else code)


def _requeue(job_id: str) -> None:
    from dtf.launch.batch.slurm import Slurm
    from dtf.log import get_logger

    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm's answer, which would hide the exit code.
    try:
        Slurm(os.environ).requeue(job_id)
    except DtfError as error:
        get_logger().warning("The job is not requeued. Continue it with `dtf submit --resume`. %s", error)


def _parse_per_node(text: str | None) -> int | str | None:
    if text is None or text in ("auto", "cpu", "gpu", "xpu"):
        return text
    if not text.isdecimal() or int(text) < 1:
        raise UsageError(f"--nproc-per-node takes a number from 1 up, or gpu, xpu, cpu or auto, not {text!r}.")
    return int(text)


def _site_wants_mpi(flags: SimpleNamespace) -> bool:
    if flags.rendezvous or flags.master_addr or flags.standalone or flags.launcher in ("local", "ssh"):
        return False
    if os.environ.get("DTF_BACKEND", "").lower() == "mpi":
        return True
    if not {"PBS_NODEFILE", "SLURM_JOB_ID"} & os.environ.keys() or "TORCHELASTIC_RUN_ID" in os.environ:
        return False
    from dtf.sites.settings import load

    return load(os.environ).mpi
