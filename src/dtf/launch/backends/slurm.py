"""Starting supervisors with srun."""

from collections.abc import Mapping

from dtf.cluster.allocation import gpus_per_task
from dtf.errors import UsageError
from dtf.launch.backends.base import RemoteBackend, supervisor_command
from dtf.launch.backends.driver import HOSTFILE, StartCommands
from dtf.launch.plan import LaunchPlan

# srun would take these from the job and apply them to our step, whose one task needs the whole node.
_STEP_SHAPE = (
    *("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_CPUS_PER_", "SRUN_CPUS_PER_TASK", "SLURM_TRES_", "SLURM_GPU"),
    *("SLURM_CPU_BIND", "SLURM_MEM_BIND", "SLURM_DISTRIBUTION", "SLURM_HOSTFILE", "SLURM_EXACT", "SLURM_HINT"),
)


class SlurmBackend(RemoteBackend):
    """Starts the supervisors as one step of the Slurm job that this process is in."""

    supports_mpi = supports_elastic = True

    def start_commands(self, plan: LaunchPlan, counts: Mapping[str, int]) -> StartCommands:
        env, allocation = plan.env, self.allocation
        if allocation is None or allocation.scheduler != "slurm":
            raise UsageError(
                "--launcher srun needs a Slurm allocation. Run it under sbatch or salloc, or use `dtf submit`."
            )
        gpus = {host.name: host.gpus for host in allocation.hosts}
        if outside := [host for host in counts if host not in gpus]:
            raise UsageError(f"{outside[0]} is not in this Slurm job. Name its own hosts, or use --launcher ssh.")
        narrowed = len(counts) < len(gpus)
        flags = [
            f"--nodes={len(counts)}",
            f"--ntasks={sum(counts.values())}",
            f"--ntasks-per-node={max(counts.values())}",
        ]
        if narrowed:
            flags.append(f"--nodelist={HOSTFILE}")
        # A step copies the job's request for GPUs. If that is for each task, or for the whole job, it does not fit.
        misfit = gpus_per_task(env) or ("SLURM_GPUS" in env and narrowed)
        if misfit and (fewest := min(gpus[host] or 0 for host in counts)):
            flags.append(f"--gpus-per-node={fewest}")
        flags += ["--overlap", "--cpu-bind=none", "--export=ALL", "--input=0", "--kill-on-bad-exit=0", "--wait=0"]
        if plan.fewest_nodes is not None:
            flags.append("--no-kill")
        step_env = {name: value for name, value in env.items() if not name.startswith(_STEP_SHAPE)}
        hostfile = "".join(f"{host}\n" for host in counts) if narrowed else ""
        return StartCommands([["srun", *flags, *supervisor_command(env)]], step_env, hostfile=hostfile)
