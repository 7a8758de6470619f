"""Starting supervisors with mpiexec, which is also how jobs start under PBS."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from dtf.cluster.mpi import identify
from dtf.launch.backends.base import RemoteBackend, supervisor_command
from dtf.launch.backends.driver import DRIVER_ENDPOINT, HOSTFILE, StartCommands
from dtf.launch.plan import LaunchPlan

# Without these, a rank that was stopped gets a page of complaint from Open MPI, after the real error.
_ALLOW_EXIT_WITHOUT_FINALIZE = ("OMPI_MCA_orte_allowed_exit_without_sync", "PRTE_MCA_prte_allowed_exit_without_sync")


class MpiBackend(RemoteBackend):
    """Starts the supervisors with the mpiexec of Open MPI, Cray PALS, MPICH or Intel MPI."""

    supports_mpi = True

    def start_commands(self, plan: LaunchPlan, counts: Mapping[str, int]) -> StartCommands:
        program, env = self.launcher, plan.env
        family, _ = identify(program, env)
        total, most = sum(counts.values()), max(counts.values())
        even = total == most * len(counts)
        if family == "openmpi":
            flags = ["--hostfile", HOSTFILE, "--map-by", f"ppr:{most}:node" if even else "slot", "--oversubscribe"]
            flags += ["--bind-to", "none", "-x", DRIVER_ENDPOINT]
            if os.geteuid() == 0:
                flags.append("--allow-run-as-root")
            env = {**env, **dict.fromkeys(_ALLOW_EXIT_WITHOUT_FINALIZE, "1")}
            lines = [f"{host} slots={count}" for host, count in counts.items()]
            # Called by its full path, Open MPI finds its daemon on hosts that have not loaded its module.
            path = Path(shutil.which(program, path=env.get("PATH")) or program).absolute()
            if any(path.with_name(daemon).exists() for daemon in ("orted", "prted")):
                program = str(path)
        elif family == "pals":
            flags = ["--hostfile", HOSTFILE, "--ppn", str(most), "--cpu-bind", "none"]
            flags += ["--envall", "--no-transfer", "--no-abort-on-failure"]
            lines = list(counts)
        else:
            per_node = ["-ppn", str(most)] if even else []
            flags = ["-f", HOSTFILE, *per_node, "-genvlist", DRIVER_ENDPOINT]
            lines = [f"{host}:{count}" for host, count in counts.items()]
            env = {**env, "I_MPI_PIN": "0", "I_MPI_JOB_RESPECT_PROCESS_PLACEMENT": "0", "HYDRA_BINDING": "none"}
        command = [program, "-n", str(total), *flags, *supervisor_command(env)]
        hostfile = "".join(f"{line}\n" for line in lines)
        return StartCommands([command], env, hostfile=hostfile, forwarded_env=self.portable_variables(plan.env))
