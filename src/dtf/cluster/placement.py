"""Which launcher started this process, and which of its processes this one is."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dtf.cluster.allocation import find_allocation, in_step
from dtf.cluster.hosts import expand_counts
from dtf.errors import UsageError

if TYPE_CHECKING:
    import psutil

#: Each launcher's variables for rank, size, local rank and local size. Launchers that usually run inside others
#: come first. Slurm precedes PALS and plain PMI because its MPI plugins set their variables too.
VARIABLES = {
    "kubeflow": ("PET_NODE_RANK", "PET_NNODES", "", ""),
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "openmpi": tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    "mpich": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""),
    "pals": ("PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
    "pmi": ("PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE"),
}
#: The launchers whose processes can call MPI_Init, and the variables through which they do.
MPI_LAUNCHERS = ("openmpi", "mpich", "srun", "pals", "pmi")
MPI_PREFIXES = ("OMPI_COMM_WORLD_", "OMPI_MCA_ess", "OMPI_MCA_orte_", "PMI_", "PMIX_", "PALS_", "MPI_LOCAL")


@dataclass(frozen=True)
class Placement:
    """This process's place among those that a launcher has started."""

    launcher: str
    rank: int
    #: None only under PALS, which may not tell.
    size: int | None
    local_rank: int | None
    local_size: int | None


def find_placement(env: Mapping[str, str]) -> Placement | None:
    """What the innermost launcher says; None if no launcher started this process."""
    launchers = _launchers_in(env)
    if len(launchers) > 1:
        launchers = _innermost(launchers, env)
    places = [_read(launcher, env) for launcher in launchers]
    if len(places) > 1 and places[0].launcher == "torchrun" and not {"LOCAL_RANK", "MASTER_ADDR"} <= env.keys():
        # A wrapper script has copied some of a launcher's variables to torchrun's. The original knows more.
        same = (place for place in places[1:] if (place.rank, place.size) == (places[0].rank, places[0].size))
        return next(same, places[0])
    return places[0] if places else None


def rank_in(env: Mapping[str, str]) -> int:
    """The rank, quickly and without fail, for deciding who logs."""
    launchers = ["torchrun"] if "RANK" in env else _launchers_in(env)
    text = env[VARIABLES[launchers[0]][0]] if launchers else ""
    return int(text) if text.isdecimal() else 0


def launcher_process(launcher: str, env: Mapping[str, str]) -> int | None:
    """The id of the process on this machine that started the launcher's ranks."""
    return next((process.pid for process, above in _ancestors() if _variables_differ(launcher, env, above)), None)


def whole_number(env: Mapping[str, str], name: str) -> int | None:
    """A variable's value as a whole number; None if it is unset or empty."""
    text = env.get(name, "").strip()
    if text and not text.isdecimal():
        raise UsageError(f"{name} must be a whole number, but it is {text}. Set it, or use `dtf launch`.")
    return int(text) if text else None


def _launchers_in(env: Mapping[str, str]) -> list[str]:
    # Kubeflow's own RANK and WORLD_SIZE are not about processes, unless a launcher in the pod has replaced them.
    in_pod = "PET_NODE_RANK" in env and "PET_NNODES" in env and "LOCAL_RANK" not in env
    typed = _typed_in_slurms_shell(env)
    conditions = {
        "kubeflow": in_pod,
        "torchrun": "WORLD_SIZE" in env and not in_pod,
        "mpich": "MPI_LOCALRANKID" in env,
        "srun": in_step(env) and not typed,
        "pmi": "MPI_LOCALRANKID" not in env and not typed,
        "pals": not typed,
    }
    return [name for name, (rank, *_) in VARIABLES.items() if env.get(rank) and conditions.get(name, True)]


def _typed_in_slurms_shell(env: Mapping[str, str]) -> bool:
    """Under `srun --pty bash` the shell is the task, and what is typed into it stands alone."""
    if "SLURM_PTY_PORT" not in env or env.get("SLURM_TASK_PID") == str(os.getpid()):
        return False
    import psutil

    try:  # Steps that are started from that shell inherit the variable, but their tasks have no terminal.
        return psutil.Process(int(env.get("SLURM_TASK_PID", ""))).terminal() is not None
    except (psutil.Error, ValueError):
        return True


def _innermost(launchers: list[str], env: Mapping[str, str]) -> list[str]:
    """Going up from parent to parent, the launchers whose variables are the first to be gone."""
    for process, above in _ancestors():
        if nearest := [launcher for launcher in launchers if _variables_differ(launcher, env, above)]:
            # At Slurm's daemon all variables are gone at once, so the others came from outside, or from a wrapper.
            if process.name() == "slurmstepd" and ("torchrun" not in nearest or "TORCHELASTIC_RUN_ID" in env):
                nearest.sort(key=lambda launcher: launcher != "srun")
            return nearest + [launcher for launcher in launchers if launcher not in nearest]
    return launchers


def _variables_differ(launcher: str, env: Mapping[str, str], other: Mapping[str, str]) -> bool:
    return any(env.get(name) != other.get(name) for name in VARIABLES[launcher])


def _ancestors() -> Iterator[tuple["psutil.Process", Mapping[str, str]]]:
    import psutil

    with suppress(psutil.Error):
        for process in psutil.Process().parents():
            try:
                yield process, process.environ()
            except psutil.AccessDenied:  # A scheduler's daemon, which belongs to root.
                yield process, {}


def _read(launcher: str, env: Mapping[str, str]) -> Placement:
    if launcher == "kubeflow" and ":" in env["PET_NNODES"]:
        env = {**env, "PET_NNODES": env["PET_NNODES"].partition(":")[2]}
    rank, size, local_rank, local_size = (whole_number(env, name) for name in VARIABLES[launcher])
    assert rank is not None
    if launcher == "kubeflow":
        local_rank, local_size = 0, 1
    elif launcher == "srun" and env.get("SLURM_STEP_TASKS_PER_NODE"):
        counts, node = expand_counts(env["SLURM_STEP_TASKS_PER_NODE"]), whole_number(env, "SLURM_NODEID") or 0
        local_size = counts[node] if node < len(counts) else None
    elif launcher == "pals":
        local_size, size = local_size or whole_number(env, "PMI_LOCAL_SIZE"), size or whole_number(env, "WORLD_SIZE")
    if size is not None and rank >= size:
        names = VARIABLES[launcher]
        raise UsageError(f"{names[0]} is {rank}, but {names[1]} is {size}. Unset both, and use `dtf launch`.")
    return Placement(launcher, rank, size, local_rank, local_size)


def size_of(place: Placement, env: Mapping[str, str]) -> int:
    """The number of processes. Where PALS does not tell, it is taken to have filled every host alike."""
    if place.size is not None:
        return place.size
    with suppress(UsageError):
        if place.local_size and (allocation := find_allocation(env)):
            return place.local_size * len(allocation.hosts)
    raise UsageError(
        "This mpiexec does not say how many ranks it started. Export WORLD_SIZE, install mpi4py, or use `dtf launch`."
    )
