"""The private file in which the submitter's environment reaches a PBS job. `qsub -V` would show it in `qstat -f`."""

import json
import os
import re
import shlex
import tempfile
from collections.abc import Mapping
from pathlib import Path

from dtf.errors import UsageError

#: As JSON, the variables whose names bash cannot export.
_ODD_NAMES = "DTF_ODD_NAMES"
#: What PBS, the node or bash sets for the job. The submitter's value counts only where they set none.
_OF_THE_JOB = re.compile(
    r"(PBS_|BASH|KRB5|XDG_SESSION_).*|.*_VISIBLE_DEVICES|ZE_AFFINITY_MASK|NCPUS|OMP_NUM_THREADS|TMPDIR|XDG_RUNTIME_DIR"
    r"|ENVIRONMENT|HOME|USER|LOGNAME|SHELL|HOST|HOSTNAME|PWD|OLDPWD|SHLVL|SHELLOPTS|E?UID|PPID|_"
)


def save(env: Mapping[str, str], folder: Path) -> Path:
    """Write `env` for bash to source, to a new file in `folder` that only its owner can read."""
    lines, odd = [], {}
    for name, value in env.items():
        if function := re.fullmatch(r"BASH_FUNC_([\w:.-]+)(%%|\(\))", name):  # Such as `module`.
            lines.append(f"eval {shlex.quote(f'{function[1]} {value}')} && export -f -- {function[1]}")
        elif not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            odd[name] = value
        elif _OF_THE_JOB.fullmatch(name):
            lines.append(f'[ -n "${{{name}+set}}" ] || export {name}={shlex.quote(value)}')
        else:
            lines.append(f"export {name}={shlex.quote(value)}")
    lines.append(f"export {_ODD_NAMES}={shlex.quote(json.dumps(odd))}\n")
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        # `dtf submit` never sends a file of such a name to a pool.
        descriptor, path = tempfile.mkstemp(prefix=".env.", dir=folder)
        with os.fdopen(descriptor, "wb") as file:
            file.write(os.fsencode("\n".join(lines)))
    except OSError as error:
        raise UsageError(
            f"Cannot save the job's environment in {folder}: {error.strerror}. "
            "Set XDG_STATE_HOME to a folder of yours that the job's nodes can read."
        ) from None
    return Path(path)


def restore_odd_names() -> None:
    """In the job's `dtf` command: set the variables that bash could not."""
    os.environ.update(json.loads(os.environ.pop(_ODD_NAMES, "{}")))
