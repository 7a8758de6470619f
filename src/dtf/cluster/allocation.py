"""The hosts that Slurm or PBS has given to the job that we are in."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from dtf.cluster.hosts import Host, expand, expand_counts, read_hostfile


@dataclass(frozen=True)
class Allocation:
    """A Slurm or PBS job and its hosts."""

    #: "slurm" or "pbs".
    scheduler: str
    job_id: str
    hosts: list[Host]


def find_allocation(env: Mapping[str, str]) -> Allocation | None:
    """The scheduler's job that `env` describes, or None outside a job."""
    # Slurm comes first, because it can pose as PBS.
    job_id = env.get("SLURM_JOB_ID") or env.get("SLURM_JOBID")
    if nodelist := env.get("SLURM_JOB_NODELIST") or env.get("SLURM_NODELIST"):
        names = expand(nodelist)
        tasks = expand_counts(env["SLURM_TASKS_PER_NODE"]) if env.get("SLURM_TASKS_PER_NODE") else []
        # Inside a step the variable describes the step, whose hosts may be fewer.
        counts: list[int | None] = [*tasks] if len(tasks) == len(names) else [None] * len(names)
        each, per_task = _gpus_on_each(env, len(names)), gpus_per_task(env)
        hosts = [
            Host(name, gpus=per_task * count if per_task and count and not in_step(env) else each, tasks=count)
            for name, count in zip(names, counts, strict=True)
        ]
        return Allocation("slurm", job_id or "", hosts)
    if env.get("PBS_NODEFILE"):
        return Allocation("pbs", env.get("PBS_JOBID", ""), read_hostfile(Path(env["PBS_NODEFILE"])))
    return None


def in_step(env: Mapping[str, str]) -> bool:
    """Whether srun started this process or one above it. A batch script and salloc's shell are no step."""
    step = env.get("SLURM_STEP_ID") or env.get("SLURM_STEPID") or "0"
    return "SLURM_STEP_NUM_TASKS" in env and "SLURM_PROCID" in env and step.isdecimal() and int(step) < 0xFFFFFFF0


def gpus_per_task(env: Mapping[str, str]) -> int | None:
    """Slurm's --gpus-per-task, which has had another variable since 23.11."""
    counts = re.findall(r"gres[/:]gpu(?::[^:=,]+)?[:=](\d+)(?=,|$)", env.get("SLURM_TRES_PER_TASK", ""))
    return _gpu_count(env.get("SLURM_GPUS_PER_TASK")) or sum(map(int, counts)) or None


def task_owns_gpus(env: Mapping[str, str], visible: int) -> bool:
    """Whether a Slurm task sees other GPUs than its neighbours do."""
    binding = env.get("SLURM_GPU_BIND") or env.get("SLURM_TRES_BIND", "")
    if re.search(r"(^|gpu:)(verbose,)?none\b", binding):
        return False
    is_bound = bool(binding or gpus_per_task(env)) or "SLURM_NTASKS_PER_GPU" in env
    return is_bound or (visible == 1 and env.get("SLURM_GPUS_ON_NODE") != "1")


def _gpus_on_each(env: Mapping[str, str], nodes: int) -> int | None:
    """The number of GPUs on every node, if Slurm tells it and it is the same on all."""
    here, total = _gpu_count(env.get("SLURM_GPUS_ON_NODE")), _gpu_count(env.get("SLURM_GPUS"))
    if total and (total % nodes or here not in (None, total // nodes)):
        return None  # --gpus leaves it to Slurm to spread them, and it has done so unevenly.
    return _gpu_count(env.get("SLURM_GPUS_PER_NODE")) or here or (total and total // nodes)


def _gpu_count(text: str | None) -> int | None:
    """The GPUs in `4`, `a100:4` or `a100:2,v100:1`."""
    return sum(map(int, re.findall(r"(?:^|[:,])(\d+)(?=,|$)", text or ""))) or None


def without_pbs_threads(env: Mapping[str, str]) -> dict[str, str]:
    """`env` without the OMP_NUM_THREADS that PBS sets by itself, which suits only one process on the node."""
    by_pbs = "PBS_JOBID" in env and env.get("OMP_NUM_THREADS") == env.get("NCPUS")
    return {name: value for name, value in env.items() if not (by_pbs and name == "OMP_NUM_THREADS")}
