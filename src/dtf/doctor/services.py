"""Checks of MPI, the scheduler and W&B. A job can do without each, so none of these is an error."""

import importlib.util
import sys
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import suppress

from dtf.cluster import mpi
from dtf.cluster.allocation import find_allocation
from dtf.cluster.programs import ask, last_line
from dtf.cluster.variables import is_on
from dtf.doctor.findings import Finding, error, ok, warning
from dtf.errors import UsageError
from dtf.launch.batch.schedulers import find_scheduler
from dtf.metrics.trackers import wandb_login
from dtf.sites.settings import load

_FAMILIES = {"openmpi": "Open MPI", "mpich": "MPICH or its kin", "pals": "Cray PALS"}
_ASK_MPI4PY = "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI; print(MPI.get_vendor()[0])"


def check_mpi(env: Mapping[str, str]) -> Iterator[Finding]:
    """Checks that mpi4py loads, and that it was built for the MPI on the PATH."""
    program = mpi.find_mpiexec(env)
    family, version = mpi.identify(program, env) if program else ("", "")
    yield ok("mpi", f"{program} is {_FAMILIES[family]} {version}" if program else "No mpiexec; srun and ssh need none")
    if not mpi.has_mpi4py():
        yield ok("mpi4py", 'Not installed; backend="mpi" needs it')
        return
    answer = ask([sys.executable, "-c", _ASK_MPI4PY], env)
    vendor, rebuild = last_line(answer.stdout), "pip install --force-reinstall --no-binary mpi4py mpi4py"
    if answer.returncode:
        fix = f"If you need it, install MPI or load its module, and then: {rebuild}"
        yield warning("mpi4py", f"It does not load: {last_line(answer.stderr)}", fix)
    elif program and (family == "openmpi") != (vendor == "Open MPI"):
        yield warning("mpi4py", f"It uses {vendor}, but {program} is {_FAMILIES[family]}.", rebuild)
    else:
        yield ok("mpi4py", f"It uses {vendor}")


def check_scheduler(env: Mapping[str, str]) -> Finding:
    """Checks that the site's settings can be read, and that Slurm or PBS answers."""
    try:
        settings, allocation = load(env), find_allocation(env)
        scheduler = find_scheduler(settings.scheduler, env)
    except UsageError as problem:
        return error("scheduler", str(problem), "Correct that; `dtf submit` and `dtf launch` read it too.")
    site = f", with the profile {settings.site}" if settings.site else ""
    if allocation:
        return ok(
            "scheduler", f"In {allocation.scheduler} job {allocation.job_id} of {len(allocation.hosts)} host(s){site}"
        )
    if scheduler is None:
        return ok("scheduler", "Neither Slurm nor PBS")
    if (reason := scheduler.why_unreachable()) is not None:
        return warning("scheduler", f"{scheduler.name} does not answer: {reason}", "Submit jobs from a login node.")
    return ok("scheduler", f"{scheduler.name} answers{site}")


def check_wandb(env: Mapping[str, str]) -> Finding:
    """Checks that someone is logged in to W&B, and that its server answers."""
    if importlib.util.find_spec("wandb") is None:
        return ok("wandb", "Not installed")
    if env.get("WANDB_MODE") in ("offline", "disabled", "dryrun"):
        return ok("wandb", f"WANDB_MODE is {env['WANDB_MODE']}")
    url, logged_in = wandb_login(env)
    if not logged_in:
        fix = "Run `wandb login`, or set WANDB_API_KEY or WANDB_MODE=offline."
        return warning("wandb", "Nobody is logged in, and a batch job cannot ask.", fix)
    if is_on("DTF_OFFLINE", env):
        return ok("wandb", "Logged in")
    try:
        with suppress(urllib.error.HTTPError):  # Any answer will do. The key is not sent.
            urllib.request.urlopen(url, timeout=5).close()
    except (OSError, ValueError) as problem:
        fix = "Set https_proxy to the site's proxy, or set WANDB_MODE=offline and run `wandb sync` later."
        return warning("wandb", f"{url} cannot be reached: {getattr(problem, 'reason', problem)}", fix)
    return ok("wandb", f"Logged in, and {url} answers")
