"""The secret of a job whose machines dtf did not start itself.

Unless the user or a launcher has given them one, the coordinator makes a random secret for this job alone. It keeps
that in private files for as long as it listens, and tells each caller their name. A caller reads a file only after
it has been written, so there is no race to create it, and no NFS client has cached its absence.
"""

import hashlib
import os
import re
import secrets
import shutil
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dtf.cluster.programs import ask
from dtf.errors import DtfError, UsageError
from dtf.log import get_logger
from dtf.rpc.connection import Connection
from dtf.rpc.listener import Endpoint, Listener, WrongListener, WrongSecret, connect_once

#: The user's own, and the one that supervisors give their ranks.
SECRET, RANK_SECRET = "DTF_JOB_SECRET", "DTF_RANK_SECRET"
_SHORTEST = 32
#: The owner of root's files on an NFS export with root_squash.
_NOBODY = 65534
#: Where Slurm copies the file to, on each node of the step.
_NODE_LOCAL = Path("/dev/shm")


def users_secret(env: Mapping[str, str]) -> str | None:
    """The value of DTF_JOB_SECRET, if it is set."""
    secret = env.get(SECRET, "").strip()
    if 0 < len(secret) < _SHORTEST:
        raise UsageError(
            f"{SECRET} has {len(secret)} characters, so it could be guessed. "
            f"Use at least {_SHORTEST} random ones, as from `openssl rand -hex 16`."
        )
    return secret or None


class JobSecret:
    """Opens the coordinator's listener, or connects to it, with the secret that this job's members share."""

    def __init__(
        self, job: str, from_launcher: str | None = None, slurm_step: str | None = None, places: Sequence[Path] = ()
    ) -> None:
        """`job` is a public name that tells this job from others. `slurm_step` is JOB.STEP, if srun started it.

        `places` are further folders that the machines may share, from `job_folders`.
        """
        self._places = places
        self._refusal = ""
        self._job = hashlib.sha256(os.fsencode(job)).hexdigest()[:16]
        self._is_from_launcher, self._slurm_step = bool(from_launcher), slurm_step
        self._given = from_launcher or users_secret(os.environ)
        self._own, self._own_id = secrets.token_hex(32), secrets.token_hex(8)
        self._folders: list[Path] = []
        self._copy: Path | None = None
        self._has_warned = False

    def listen(self, addresses: Sequence[str], ports: Sequence[int]) -> Listener:
        """On the coordinator. Raises OSError if no port is free."""
        label = f"{self._job} {'' if self._given else self._own_id}"
        listener = Listener(addresses, ports, self._given or self._own, label, self._warn)
        if not self._given and not self._folders:
            self._publish()
        return listener

    def connect(self, endpoint: Endpoint, hello: Any, patience_s: float) -> Connection:
        """On the other members. Raises OSError if another try may succeed."""
        try:
            return connect_once(endpoint, hello, patience_s, self._find)
        except WrongSecret:
            if self._is_from_launcher:  # Then it was another job that answered.
                raise
            problem = f"{socket.gethostname()} does not have the secret of the job at {endpoint}."
            raise DtfError(f"{problem}{self._refusal} {_advice()}") from None

    def close(self) -> None:
        """Delete the files."""
        while self._folders:
            shutil.rmtree(self._folders.pop(), ignore_errors=True)
        if self._copy is not None:
            with suppress(OSError):
                self._copy.unlink()

    def _publish(self) -> None:
        written = None
        existing = [next(filter(os.path.isdir, (place, *place.parents))) for place in self._places]
        for path in _shared_paths(self._own_id, existing):
            with suppress(OSError):  # Any one place may be read-only or full.
                path.parent.mkdir(0o700, parents=True)
                self._folders.append(path.parent)
                path.with_name(".gitignore").write_text("*\n")  # `dtf submit` obeys it too.
                with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
                    if _why_not_private(file.fileno()):  # Some mounts force an owner or a mode.
                        continue
                    file.write(self._own)
                written = path
        if written and self._slurm_step:
            self._copy = _NODE_LOCAL / written.name
            ask(["sbcast", f"--jobid={self._slurm_step}", str(written), str(self._copy)], timeout_s=30)

    def _find(self, label: str) -> str:
        job, _, file_id = label.partition(" ")
        if job != self._job:
            raise WrongListener("another job answers there")
        if self._given or not re.fullmatch(r"[0-9a-f]{16}", file_id):
            return self._given or self._own
        # With their parents, as a folder may have been made since the coordinator wrote its files.
        paths = _shared_paths(file_id, [folder for place in self._places for folder in (place, *place.parents)])
        if self._slurm_step:
            self._copy = _NODE_LOCAL / paths[0].name
            paths.insert(0, self._copy)
        # With no file, a proof from the wrong secret lets the coordinator tell its user too.
        return next(filter(None, map(self._read, paths)), self._own)

    def _read(self, path: Path) -> str | None:
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # Another user may have put a link or a pipe there.
        try:
            with os.fdopen(os.open(path, flags), errors="replace") as file:
                if not (problem := _why_not_private(file.fileno())):
                    return file.read(100)
        except OSError as error:
            if not isinstance(error, PermissionError) or not os.path.lexists(path.parent):
                return None
            problem = "this user may not read it"
        self._refusal = f" It found {path.absolute()}, but cannot use it: {problem}."
        return None

    def _warn(self, address: str) -> None:
        if not self._has_warned and not self._is_from_launcher:
            self._has_warned = True
            get_logger("dtf.wait", all_ranks=True).warning(
                "Turned away %s, which does not have this job's secret. %s", address, _advice()
            )


def job_folders(command: Sequence[str], *directories: str | None) -> list[Path]:
    """The folder of a command's script, and those of `directories` that are set and are not URLs."""
    files = [Path(word) for word in command if os.path.isfile(word)]  # noqa: PTH113
    scripts = [file for file in files if not re.fullmatch(r"python[\d.]*|(ba|da|z)?sh|env", file.name)]
    folders = [Path(directory) for directory in directories if directory and "://" not in directory]
    return [folder.absolute() for folder in (*folders, *(script.parent for script in scripts[:1]))]


def _shared_paths(file_id: str, places: Sequence[Path]) -> list[Path]:
    """In the home directory, in the working directory, in `places` and, for members on this machine, in /tmp."""
    home = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "dtf")  # noqa: PTH111
    name = f".dtf-secret-{file_id}"
    return [place / name / name for place in (home, Path(), *places, Path("/tmp")) if not str(place).startswith("~")]


def _why_not_private(descriptor: int) -> str | None:
    status = os.fstat(descriptor)
    if status.st_uid not in (os.geteuid(), _NOBODY):
        return f"its owner is user {status.st_uid}, and this is user {os.geteuid()}"
    return f"its mode, {status.st_mode & 0o777:o}, lets other users in" if status.st_mode & 0o077 else None


def _advice() -> str:
    need = f"Unless a job's machines share a home, working, run, log or script directory, all need the same {SECRET}."
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        return (
            f"{need} Run `kubectl create secret generic dtf --from-literal={SECRET}=$(openssl rand -hex 16)`, "
            "and give every pod's container `envFrom: [{secretRef: {name: dtf}}]`."
        )
    return f"{need} Run `openssl rand -hex 16` once, and `export {SECRET}=THAT_VALUE` on each machine."
