"""The two kinds of launch backend: this process is a supervisor, or it starts them through another program."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from dtf.cluster.allocation import Allocation, without_pbs_threads
from dtf.cluster.placement import MPI_PREFIXES
from dtf.launch.agent.supervisor import Outcome, supervise
from dtf.launch.backends.driver import Driver, StartCommands
from dtf.launch.layout import NodeSpec
from dtf.launch.plan import LaunchPlan, LocalResources
from dtf.launch.rendezvous.discovery import DiscoveryBackend

# These describe one machine or one login, and would be wrong on another.
_PER_HOST_PREFIXES = (
    *("SSH_", "XDG_RUNTIME", "XDG_SESSION", "DBUS_", "SLURM", "SRUN_", "PBS_", "BASH_FUNC_", "KRB5", "HYDRA_"),
    *MPI_PREFIXES,
)
_PER_HOST_NAMES = ("HOME", "USER", "LOGNAME", "SHELL", "HOST", "HOSTNAME", "DISPLAY", "TMPDIR", "PWD", "SHLVL", "_")
_DEVICE_MASKS = ("_VISIBLE_DEVICES", "ZE_AFFINITY_MASK", "GPU_DEVICE_ORDINAL")


class LaunchBackend:
    """A way to start a job's supervisors, which in turn start the ranks."""

    def run(self, plan: LaunchPlan) -> Outcome:
        """Run the job to its end."""
        raise NotImplementedError


@dataclass(frozen=True)
class LocalBackend(LaunchBackend):
    """Starts this machine's ranks only. On a job's other machines, the user, srun or mpiexec runs `dtf launch` too."""

    resources: LocalResources
    #: Makes the object through which those machines find each other.
    make_discovery: Callable[[], DiscoveryBackend] | None = None

    def run(self, plan: LaunchPlan) -> Outcome:
        discovery = self.make_discovery() if self.make_discovery and plan.nodes > 1 else None
        return supervise(plan, self.resources, discovery)


class RemoteBackend(LaunchBackend):
    """Starts a supervisor on each host through another program, while this process acts as the job's driver."""

    #: Whether the supervisors are MPI processes, as --mpi needs.
    supports_mpi = False
    #: Whether the job can outlive one of its hosts, as --nnodes MIN:MAX and --spare-hosts need.
    supports_elastic = False

    def __init__(
        self, launcher: str, plan: LaunchPlan, specs: Sequence[NodeSpec], allocation: Allocation | None, *, mpi: bool
    ) -> None:
        """`launcher` is the value of --launcher. With `mpi`, every rank has a supervisor of its own."""
        self.launcher, self.specs, self.allocation, self.mpi = launcher, specs, allocation, mpi
        self.start = self.start_commands(plan, {spec.host or "": spec.ranks if mpi else 1 for spec in specs})

    def start_commands(self, plan: LaunchPlan, counts: Mapping[str, int]) -> StartCommands:
        """The commands that run `supervisor_command` `counts[host]` times on each host."""
        raise NotImplementedError

    def run(self, plan: LaunchPlan) -> Outcome:
        return Driver(plan, self.specs, self.start, supervisor_per_rank=self.mpi).run()

    def portable_variables(self, env: Mapping[str, str]) -> dict[str, str]:
        """The variables of `env` that are valid on other hosts."""
        masks = _DEVICE_MASKS if self.allocation else ()  # A scheduler sets each host's device masks itself.
        return {
            name: value
            for name, value in without_pbs_threads(env).items()
            if not (name.startswith(_PER_HOST_PREFIXES) or name in _PER_HOST_NAMES or name.endswith(masks))
        }


def supervisor_command(env: Mapping[str, str]) -> list[str]:
    """The command that runs a supervisor: this very Python, with the variables it needs to start and to find dtf.

    The user's command is no part of it. That reaches the supervisors as JSON, so no launcher or shell can mangle it.
    """
    needed = {name: env[name] for name in ("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONUSERBASE") if env.get(name)}
    if paths := env.get("PYTHONPATH"):
        needed["PYTHONPATH"] = os.pathsep.join(str(Path(entry).absolute()) for entry in paths.split(os.pathsep))
    prefix = ["/usr/bin/env", *(f"{name}={value}" for name, value in needed.items())] if needed else []
    return [*prefix, sys.executable, "-m", "dtf.launch.remote"]
