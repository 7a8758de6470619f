"""MPI's launchers and mpi4py."""

import atexit
import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dtf.cluster.ending import is_failing, watch_exit
from dtf.cluster.placement import Placement
from dtf.cluster.programs import ask
from dtf.errors import UsageError


def find_mpiexec(env: Mapping[str, str]) -> str | None:
    """The name of MPI's launcher on the PATH, if there is one."""
    return next((name for name in ("mpiexec", "mpirun") if shutil.which(name, path=env.get("PATH"))), None)


def identify(program: str, env: Mapping[str, str]) -> tuple[str, str]:
    """A launcher's family ("openmpi", "pals" or "mpich", whose flags Intel's and others share), and its version."""
    answer = ask([program, "--version"], env, timeout_s=30)
    text, path = answer.stdout + answer.stderr, Path(shutil.which(program, path=env.get("PATH")) or program).resolve()
    version = re.search(r"\d+\.\d[\w.]*", text)
    if re.search(r"Open MPI|OpenRTE|PRRTE|Spectrum MPI", text):
        family = "openmpi"
    else:
        family = "pals" if "pals" in path.parts or text.startswith("mpiexec version") else "mpich"
    return family, version[0] if version else ""


def has_mpi4py() -> bool:
    """Whether mpi4py is installed. It is not imported, since that would start MPI."""
    return importlib.util.find_spec("mpi4py") is not None


def _start_mpi() -> Any:
    """Import mpi4py so that a rank that fails leaves without MPI_Finalize, in which it would wait for ever."""
    import mpi4py

    if "mpi4py.MPI" in sys.modules:
        return sys.modules["mpi4py.MPI"]
    mpi4py.rc.finalize = False
    from mpi4py import MPI

    pid = os.getpid()
    watch_exit()
    atexit.register(lambda: finish_mpi() if os.getpid() == pid else None)
    return MPI


def finish_mpi() -> None:
    """Calls MPI_Finalize, unless this process is failing. No other MPI process can end before this one has."""
    MPI = sys.modules.get("mpi4py.MPI")
    if MPI and MPI.Is_initialized() and not (is_failing() or MPI.Is_finalized()):
        MPI.Finalize()


def mpi_world(place: Placement) -> Any:
    """mpi4py's COMM_WORLD, checked to hold the very processes that the launcher started."""
    if not has_mpi4py():
        raise UsageError("This needs mpi4py, built for the MPI that starts the job: pip install mpi4py")
    try:
        MPI = _start_mpi()
    except (ImportError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise UsageError(f"mpi4py does not load ({reason}). Install MPI, or load the site's module for it.") from None
    world = MPI.COMM_WORLD
    if world.rank != place.rank or world.size < (place.local_size or 1) or place.size not in (None, world.size):
        raise UsageError(
            f"The launcher made this rank {place.rank} of {place.size}, but to {MPI.get_vendor()[0]} it is "
            f"{world.rank} of {world.size}. Use the mpiexec of that library, or set SLURM_MPI_TYPE to its "
            "entry in `srun --mpi=list`, or build mpi4py for yours: "
            "pip install --force-reinstall --no-binary mpi4py mpi4py"
        )
    return world
