"""The batch schedulers that dtf knows."""

import shutil
from collections.abc import Mapping

from dtf.errors import UsageError
from dtf.launch.batch.base import Scheduler
from dtf.launch.batch.pbs import Pbs
from dtf.launch.batch.slurm import Slurm

#: In the order in which they are looked for. Slurm comes first, as it can ship a qsub.
SCHEDULERS: dict[str, type[Scheduler]] = {scheduler.name: scheduler for scheduler in (Slurm, Pbs)}


def find_scheduler(name: str | None, env: Mapping[str, str]) -> Scheduler | None:
    """The scheduler of that name or, without a name, the first that is installed."""
    if name is not None:
        if name not in SCHEDULERS:
            raise UsageError(f"The scheduler must be {' or '.join(SCHEDULERS)}, not {name!r}.")
        return SCHEDULERS[name](env)
    for scheduler in SCHEDULERS.values():
        if shutil.which(scheduler.submit_program, path=env.get("PATH")):
            return scheduler(env)
    return None
