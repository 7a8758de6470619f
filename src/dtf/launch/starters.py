"""The commands by which srun, mpiexec and ssh start a supervisor on each host.

The user's command is in none of them. It reaches the supervisors as JSON, so no launcher or shell can mangle it.
"""

import os
import shlex
import shutil
import socket
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dtf.cluster.allocation import Allocation, gpus_per_task, without_pbs_threads
from dtf.cluster.hosts import short_name
from dtf.cluster.mpi import identify
from dtf.cluster.placement import MPI_PREFIXES
from dtf.errors import UsageError

#: Stands in a command for a temporary file that holds `Starter.hostfile`.
HOSTFILE = "<hostfile>"
#: The variable in which supervisors get the driver's invitation.
TICKET = "DTF_TICKET"

# srun would take these from the job and apply them to our step, whose one task needs the whole node.
_STEP_SHAPE = (
    *("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_CPUS_PER_", "SRUN_CPUS_PER_TASK", "SLURM_TRES_", "SLURM_GPU"),
    *("SLURM_CPU_BIND", "SLURM_MEM_BIND", "SLURM_DISTRIBUTION", "SLURM_HOSTFILE", "SLURM_EXACT", "SLURM_HINT"),
)
# These describe one machine or one login, and would be wrong on another.
_STAY = (
    *("SSH_", "XDG_RUNTIME", "XDG_SESSION", "DBUS_", "SLURM", "SRUN_", "PBS_", "BASH_FUNC_", "KRB5", "HYDRA_"),
    *MPI_PREFIXES,
)
_STAY_EXACTLY = ("HOME", "USER", "LOGNAME", "SHELL", "HOST", "HOSTNAME", "DISPLAY", "TMPDIR", "PWD", "SHLVL", "_")
_DEVICE_MASKS = ("_VISIBLE_DEVICES", "ZE_AFFINITY_MASK", "GPU_DEVICE_ORDINAL")


@dataclass(frozen=True)
class Starter:
    #: One command that starts all supervisors or, under ssh, one for each.
    commands: Sequence[Sequence[str]]
    env: Mapping[str, str]
    #: Whether a command's stdin and stdout are the line to its supervisor. If not, supervisors call back.
    piped: bool = False
    hostfile: str = ""
    #: The variables that the launcher cannot be trusted to pass on, and that go with the plan.
    carried: Mapping[str, str] = field(default_factory=dict)


def make_starter(
    launcher: str, counts: Mapping[str, int], env: Mapping[str, str], allocation: Allocation | None, *, elastic: bool
) -> Starter:
    """`counts` are the supervisors to start on each host."""
    if launcher == "srun":
        return _srun(counts, env, allocation, elastic)
    # A scheduler sets each host's device masks itself.
    masks = _DEVICE_MASKS if allocation else ()
    carried = {
        name: value
        for name, value in without_pbs_threads(env).items()
        if not (name.startswith(_STAY) or name in _STAY_EXACTLY or name.endswith(masks))
    }
    if launcher == "ssh":
        return Starter(_ssh(counts, env), env, piped=True, carried=carried)
    family, _ = identify(launcher, env)
    total, most = sum(counts.values()), max(counts.values())
    even = total == most * len(counts)
    if family == "openmpi":
        flags = ["--hostfile", HOSTFILE, "--map-by", f"ppr:{most}:node" if even else "slot", "--oversubscribe"]
        flags += ["--bind-to", "none", "-x", TICKET, *["--allow-run-as-root"] * (os.geteuid() == 0)]
        # Else a rank that was stopped before MPI_Finalize gets a page of complaint, after the real error.
        env = {**env, "OMPI_MCA_orte_allowed_exit_without_sync": "1", "PRTE_MCA_prte_allowed_exit_without_sync": "1"}
        lines = [f"{host} slots={count}" for host, count in counts.items()]
    elif family == "pals":
        flags = ["--hostfile", HOSTFILE, "--ppn", str(most), "--cpu-bind", "none"]
        flags += ["--envall", "--no-transfer", "--no-abort-on-failure"]
        lines = list(counts)
    else:
        flags = ["-f", HOSTFILE, *["-ppn", str(most)] * even, "-genvlist", TICKET]
        lines = [f"{host}:{count}" for host, count in counts.items()]
        env = {**env, "I_MPI_PIN": "0", "I_MPI_JOB_RESPECT_PROCESS_PLACEMENT": "0", "HYDRA_BINDING": "none"}
    # Called by its full path, Open MPI finds its daemon on hosts that have not loaded its module.
    path = Path(shutil.which(launcher, path=env.get("PATH")) or launcher).absolute()
    if family == "openmpi" and any(path.with_name(daemon).exists() for daemon in ("orted", "prted")):
        launcher = str(path)
    command = [launcher, "-n", str(total), *flags, *_supervisor(env)]
    return Starter([command], env, hostfile="".join(f"{line}\n" for line in lines), carried=carried)


def is_here(host: str) -> bool:
    """By name alone: a look-up for each of 10,000 hosts would take too long."""
    own = socket.gethostname()
    if "." in host and "." in own and host.lower() != own.lower():
        return host == "127.0.0.1"
    return "@" not in host and short_name(host) in ("localhost", "127.0.0.1", "::1", short_name(own))


def _srun(counts: Mapping[str, int], env: Mapping[str, str], allocation: Allocation | None, elastic: bool) -> Starter:
    if allocation is None or allocation.scheduler != "slurm":
        raise UsageError(
            "--launcher srun needs a Slurm allocation. Run it under sbatch or salloc, or use `dtf submit`."
        )
    gpus = {host.name: host.gpus for host in allocation.hosts}
    if strangers := [host for host in counts if host not in gpus]:
        raise UsageError(f"{strangers[0]} is not in this Slurm job. Name its own hosts, or use --launcher ssh.")
    narrowed = len(counts) < len(gpus)
    flags = [f"--nodes={len(counts)}", f"--ntasks={sum(counts.values())}", f"--ntasks-per-node={max(counts.values())}"]
    flags += [f"--nodelist={HOSTFILE}"] * narrowed
    # A step copies the job's request for GPUs. If that is for each task, or for the whole job, it does not fit.
    misfit = gpus_per_task(env) or ("SLURM_GPUS" in env and narrowed)
    if misfit and (fewest := min(gpus[host] or 0 for host in counts)):
        flags.append(f"--gpus-per-node={fewest}")
    flags += ["--overlap", "--cpu-bind=none", "--export=ALL", "--input=0", "--kill-on-bad-exit=0", "--wait=0"]
    flags += ["--no-kill"] * elastic
    own = {name: value for name, value in env.items() if not name.startswith(_STEP_SHAPE)}
    hostfile = "".join(f"{host}\n" for host in counts) * narrowed
    return Starter([["srun", *flags, *_supervisor(env)]], own, hostfile=hostfile)


def _ssh(hosts: Collection[str], env: Mapping[str, str]) -> list[list[str]]:
    command = [*_supervisor(env), "--piped"]
    ssh, text = ["ssh", "-T", "-oBatchMode=yes", "-oConnectTimeout=20", "-oServerAliveInterval=15"], shlex.join(command)
    here = [host for host in hosts if is_here(host)]
    if len(here) > 1:  # Namesakes in several domains, of which at most one is this machine.
        here = [host for host in here if "." not in host or host == "127.0.0.1"]
    return [command if host in here else [*ssh, host, text] for host in hosts]


def _supervisor(env: Mapping[str, str]) -> list[str]:
    """This very Python, with the variables that it needs in order to start and to find dtf."""
    needed = {name: env[name] for name in ("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONUSERBASE") if env.get(name)}
    if paths := env.get("PYTHONPATH"):
        needed["PYTHONPATH"] = os.pathsep.join(str(Path(entry).absolute()) for entry in paths.split(os.pathsep))
    settings = [f"{name}={value}" for name, value in needed.items()]
    return [*["/usr/bin/env"] * bool(settings), *settings, sys.executable, "-m", "dtf.launch.remote"]
