"""A sweep's directory, and its `sweep.json`, from which the sweep goes on and the dashboard shows it."""

import errno
import fcntl
import hashlib
import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from dtf import rundir
from dtf.errors import DtfError, UsageError
from dtf.files import cannot_write, write_whole
from dtf.log import get_logger
from dtf.record.masking import MASK, is_secret_name, mask_command, mask_text
from dtf.sweep.halving import SuccessiveHalving, Trial
from dtf.sweep.space import Choices, Params, fill, parse_space

NAME, FORMAT, VERSION = "sweep.json", "dtf-sweep", 1
_LOCK = ".sweep-lock"

log = get_logger()


@dataclass(frozen=True)
class Settings:
    """What makes two sweeps the same one."""

    command: list[str]
    #: As `--param` gave them.
    params: list[str]
    metric: str
    mode: str
    sampler: str | None
    total: int
    seed: int
    rungs: list[str]
    reduction_factor: int
    #: local, slurm, pbs, or a pool's address.
    place: str

    @property
    def digest(self) -> str:
        """Tells these settings from all others."""
        return hashlib.sha256(json.dumps(asdict(self)).encode()).hexdigest()[:16]

    @cached_property
    def masked(self) -> dict[str, Any]:
        """The settings as they are stored, without the secrets that they may hold."""
        secret_names = {name for name, _ in self._secrets}
        params = [
            f"{name}={MASK}" if (name := text.partition("=")[0]) in secret_names else text for text in self.params
        ]
        return asdict(self) | {"command": mask_command(self.command), "params": params, "place": mask_text(self.place)}

    def mask_params(self, params: Params) -> Params:
        """A trial's parameters as they are stored: a secret one as its place in the list, such as `***2`."""
        return {name: self._secrets.get((name, value), value) for name, value in params.items()}

    def unmask_params(self, params: Params) -> Params:
        """The parameters from which `mask_params` has made these."""
        return {name: self._listed.get((name, value), value) for name, value in params.items()}

    @cached_property
    def _listed(self) -> dict[tuple[str, str], str]:
        """Each listed value, by its parameter's name and its masked form."""
        return {
            (name, f"{MASK}{place}"): value
            for name, parameter in parse_space(self.params, self.command).items()
            if isinstance(parameter, Choices)
            for place, value in enumerate(parameter.values, 1)
        }

    @cached_property
    def _secrets(self) -> dict[tuple[str, str], str]:
        """The masked form of each value that has a secret name, or that would be masked in the command."""
        return {
            (name, value): masked
            for (name, masked), value in self._listed.items()
            if is_secret_name(name) or value not in " ".join(mask_command(fill(self.command, {name: value})))
        }


class Sweep:
    """A sweep's state, and the directory in which it is kept."""

    def __init__(self, directory: Path, settings: Settings, code: str) -> None:
        """Open or begin the sweep. `code` is a digest of the project's code."""
        self.directory, self.settings = directory.absolute(), settings
        stored = _read(directory) or {"id": secrets.token_hex(8), "digest": settings.digest, "trials": []}
        if stored["digest"] != settings.digest:
            changed = [name for name, value in settings.masked.items() if stored.get(name) != value] or ["command"]
            raise UsageError(
                f"{directory} holds a sweep with other settings ({', '.join(changed)}). "
                "Repeat its command to go on with it, or name another directory."
            )
        self.id: str = stored["id"]
        self._code = code
        try:
            trials = [Trial(**fields) for fields in stored["trials"]]
        except TypeError as error:
            raise DtfError(f"{directory / NAME} is damaged: {error}. Start a new sweep in another directory.") from None
        for trial in trials:
            trial.params = settings.unmask_params(trial.params)
        self.search = SuccessiveHalving(
            trials, settings.total, settings.mode, settings.rungs, settings.reduction_factor
        )

    def folder(self, trial: Trial) -> Path:
        """Holds all of a trial's files. It is also the run's directory, unless the script names its own."""
        return self.directory / trial.name

    def save(self) -> None:
        """Replace `sweep.json` with the present state."""
        record = {"format": FORMAT, "version": VERSION, "id": self.id, **self.settings.masked}
        record |= {"digest": self.settings.digest, "code": self._code, "is_over": self.search.is_over}
        trials = [vars(trial) | {"params": self.settings.mask_params(trial.params)} for trial in self.search.trials]
        text = json.dumps({**record, "trials": trials})
        try:
            write_whole(self.directory / NAME, lambda draft: draft.write_text(text))
        except OSError as error:
            raise cannot_write(self.directory / NAME, error) from None


def choose_directory(settings: Settings, code: str, program: str, *, resume: bool) -> Path:
    """The last sweep under runs/ with these settings if it was interrupted, or else a new directory.

    A sweep whose `code` has changed since then goes on only with `resume`.
    """
    for path in sorted(rundir.RUNS.glob(f"*/{NAME}"), key=lambda path: path.parent.name, reverse=True):
        with suppress(DtfError):
            if not (stored := _read(path.parent)) or stored["digest"] != settings.digest:
                continue
            if resume or (not stored.get("is_over") and stored.get("code") == code):
                return path.parent
            if not stored.get("is_over"):
                text = "The code has changed since %s was interrupted, so this is a new sweep. --resume would go on."
                log.warning(text, path.parent)
            break
    if resume:
        raise UsageError(f"There is no sweep with this command and these settings in {rundir.RUNS.absolute()}.")
    try:
        return rundir.create(f"sweep-{program}")
    except OSError as error:
        raise DtfError(f"Cannot make the sweep's directory: {error}. Name one with --run-dir.") from None


@contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Make the directory, and keep a second `dtf sweep` out of it."""
    if not (directory / NAME).exists() and any(path.name[0] != "." for path in directory.glob("*")):
        raise UsageError(f"{directory} holds files, and no sweep. Name a new directory.")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        file = (directory / _LOCK).open("ab")
    except OSError as error:
        raise DtfError(f"The sweep's directory cannot be written: {error}. Name another with --run-dir.") from None
    with file:
        if not try_lock(file):
            raise DtfError(f"Another `dtf sweep` is running in {directory}. Stop it, or name another --run-dir.")
        yield


def try_lock(file: IO[bytes]) -> bool:
    """Lock the file, and return False if another process has. Some cluster file systems have no locks."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.EACCES, errno.EAGAIN)
    return True


def _read(directory: Path) -> dict[str, Any] | None:
    path = directory / NAME
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != FORMAT or not {"id", "digest", "trials", "version"} <= stored.keys():
            raise ValueError("it is not a sweep's")
    except FileNotFoundError:
        return None
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise DtfError(f"{path} cannot be read: {error}. Start a new sweep in another directory.") from None
    if stored["version"] != VERSION:
        raise DtfError(f"{path} is from a newer dtf. Upgrade dtf, or start a new sweep in another directory.")
    return dict(stored)
