"""Whose run a checkpoint belongs to: the script, its arguments, its data and the job."""

import json
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from dtf import rundir
from dtf.data.fingerprint import Fingerprint, is_other_data
from dtf.errors import UsageError
from dtf.log import get_logger
from dtf.rpc import control
from dtf.rpc.channel import LAUNCHED_AT, POOL_JOB

_FIX = "Use another directory for a new run, or pass allow_changes=True to go on with this one."
_FIX_IF_CHOSEN = 'To go on with other samples, give a Run for torch fresh="data". Otherwise pass allow_changes=True.'
_RANDOM_DATA = (
    "If the script draws or splits its data at random, as random_split does, it must seed that first, "
    "for example with torch.manual_seed(0). "
)
_KEY = "identity"
_OPTION = re.compile(r"(--[A-Za-z][\w.-]*|-[A-Za-z])(?:=(.*))?|([A-Za-z_+][\w.]*)=([^=].*)", re.DOTALL)
_CONFIGURATION = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin")
_MOST_FILES = 200
#: For a launch, a Slurm job and a pool's: the variable that names the job, and one that differs each time it starts.
_STARTS = (
    (LAUNCHED_AT, "TORCHELASTIC_RESTART_COUNT"),
    ("SLURM_JOB_ID", "SLURM_RESTART_COUNT"),
    (POOL_JOB, LAUNCHED_AT),
)

log = get_logger()


class InitialWeights(NamedTuple):
    """A checksum of the initial weights that a script gives a run.

    Two checksums compare only within a process, as the weights may be unseeded.
    """

    layout: str = ""
    checksum: str = ""
    #: Whether the models are as an earlier run has left them.
    are_left_over: bool = False


@dataclass(frozen=True)
class _Stage:
    """A run of this process, with its place among the stages that its directory's checkpoints list."""

    place: int
    length: Any
    has_weights_left_over: bool
    #: The checksum of the initial weights, for each of the settings and layouts that the directory has seen.
    checksums: dict[str, str]
    #: The id of the last exception that had reached a notebook's prompt.
    last_error: int


#: The last one in each directory.
_last_stages: dict[Path, _Stage] = {}


class RunIdentity:
    """Keeps a script from taking another's checkpoint or result for its own. All ranks call its methods together."""

    def __init__(self, *, allow_changes: bool) -> None:
        self.allows_changes = allow_changes
        #: Whether the user has named the checkpoint, which may then be another script's or another trial's.
        self.is_chosen = False
        self._record: dict[str, Any] = {}
        self._stored: Mapping[str, Any] = {}
        self._directory = Path()
        self._has_resume_option = self._is_known_stage = False
        self._stage: _Stage | None = None
        #: Whether this is a later stage of an unchanged script. What it gives is then no edit: the script has changed
        #: the settings that an earlier stage loaded from this one's checkpoint, as with `lr *= 0.1`.
        self.repeats_stage = False
        #: Each entry completes "The run had ...". Settings are listed apart, as they differ between a script's stages.
        self._differences: list[str] = []
        self._other_settings: list[str] = []
        self._edited: list[str] = []

    def describe(self, directory: Path, data: Mapping[str, Sequence[Fingerprint]]) -> None:
        """Record this process as the user of `directory`.

        Rank 0's `data` counts. By each data set's name, it has the fingerprint of the samples and that of batches.
        """

        def on_first_rank() -> Any:
            script = rundir.Script.running(directory)
            record = {
                "script": script and asdict(script),
                "arguments": _arguments(directory),
                "code": _code(script),
                "data": {name: samples for name, (samples, _) in data.items()},
                "batches": {name: batches for name, (_, batches) in data.items()},
                "stages": [],
                "job": this_start(),
            }
            return record, rundir.RESUME in os.environ

        self._directory = directory
        self._record, self._has_resume_option = control.current().run_on_rank_0("the start of the run", on_first_rank)

    def state(self) -> dict[str, Any]:
        """The entries that identify this run, for the loop's state in a checkpoint."""
        return {_KEY: self._record} if self._record else {}

    def require_same_run(self, where: str, loop: Mapping[str, Any], *, compares_data: bool = True) -> None:
        """Refuse the checkpoint of another script or of other data. `loop` is from that checkpoint."""
        was, now = loop.get(_KEY, {}), self._record
        self._stored, self._differences, self._edited = was, [], []
        if not was or not now:
            return
        if not self.is_chosen and control.current().run_on_rank_0("the start of the run", self._is_other_script):
            self.require_allowed(where, f"was started by {was['script']['path']}, not by {now['script']['path']}")
        if compares_data and self._has_other("data"):
            self.require_allowed(where, "was trained on other data", _RANDOM_DATA)
        elif compares_data and self._has_other("batches"):
            self._differences.append("another collate_fn")
        names = sorted({*was["arguments"], *now["arguments"]})
        if other := [name for name in names if was["arguments"].get(name) != now["arguments"].get(name)]:
            self._differences.append(f"other command-line arguments ({', '.join(other)})")
        self._edited = [name for name, digest in now["code"].items() if was["code"].get(name, digest) != digest]

    def require_allowed(self, where: str, change: str, hint: str = "") -> None:
        """Refuse a change, or with `allow_changes` warn of it. `change` completes "The run ..."."""
        if not self.allows_changes:
            raise UsageError(f"The run in {where} {change}. {hint}{_FIX_IF_CHOSEN if self.is_chosen else _FIX}")
        log.warning("The run %s.", change)

    def note_settings(self, length: Any, settings: Any, weights: InitialWeights, differences: list[str]) -> None:
        """Record the run's settings, as plain values, and their `differences` from the checkpoint's run.

        A script may train in stages, with several runs in one directory. When it restarts, the checkpoint is from a
        later stage than its first run's, so checkpoints list the stages. A run is a listed one if it has its settings,
        or if it follows the one before and has its `length`: its objects then hold the settings of that checkpoint.
        """
        stages, before = self._stored.get("stages", []), self._before()
        entry = {"length": length, "settings": rundir.short_digest(repr(settings).encode())}
        place = before.place + 1 if before else 0
        follows = bool(before and length and place < len(stages) and stages[place]["length"] == length)
        self._is_known_stage = follows or entry in stages
        if self._is_known_stage and not follows:
            place = stages.index(entry)
        if not self._is_known_stage:
            stages = [*stages[:place], entry]
            place = len(stages) - 1
        self._record["stages"] = stages
        checksums, last_error = before.checksums if before else {}, id(getattr(sys, "last_value", None))
        self._stage = _Stage(place, length, weights.are_left_over, checksums, last_error)
        has_restarted = is_restart(self._stored.get("job", ()), self._record.get("job", ()))
        is_unchanged = has_restarted or not (self._differences or self._edited)
        self.repeats_stage = follows and is_unchanged and not self.is_chosen
        self._other_settings = [] if self.repeats_stage else differences
        if not follows and checksums.setdefault(f"{entry} {weights.layout}", weights.checksum) != weights.checksum:
            self._differences.append("other initial weights or another seed")

    def require_own_result(self, where: str) -> None:
        """For a run with no step to take: refuse to present the checkpoint as the result of something else."""
        differences, is_resuming = self._own_differences(), self._is_asked_to_resume()
        if self._edited and not is_resuming:
            differences.append(f"other code ({_some(self._edited, ', ')})")
        self._differences, self._other_settings, self._edited = [], [], []
        if not differences:
            return
        change = f"has no step left to take, and was trained with {_some(differences, '; ')}"
        if is_resuming and control.current().run_on_rank_0("the start of the run", self._has_successor):
            log.warning("The run in %s %s. The script goes on to its next run.", where, change)
        else:
            self.require_allowed(where, change)

    def require_same_trial(self, where: str, *, was_stopped: bool) -> None:
        """For a run with steps left: refuse to go on from another trial, which `run.stop()` or a `break` has ended."""
        stages, before, stage = self._stored.get("stages"), self._before(), self._stage
        if self.is_chosen or not stages or not stage or _is_longer(stage.length, stages[-1]["length"]):
            return
        if before:
            has_ended = (was_stopped or before.last_error == stage.last_error) and not stage.has_weights_left_over
        else:
            has_ended = was_stopped and not self._is_asked_to_resume()
        if has_ended and (differences := self._own_differences()):
            self.require_allowed(where, f"was ended early, and was trained with {_some(differences, '; ')}")

    def go_on(self) -> None:
        """Log the differences and mark the directory as this script's, once any checkpoint has been accepted."""
        if self._stage:
            _last_stages[self._directory] = self._stage
        if differences := [*self._differences, *self._other_settings]:
            log.warning("The run had %s. It goes on with what the script gives now.", _some(differences, "; "))
        if self._edited:
            log.info("The code has been edited since the checkpoint: %s.", _some(self._edited, ", "))
        if control.current().rank == 0:
            rundir.note_script(self._directory)

    def _has_other(self, key: str) -> bool:
        was = self._stored.get(key, {})
        return any(is_other_data(was.get(name, []), now) for name, now in self._record[key].items())

    def _before(self) -> _Stage | None:
        """This process's previous run in the directory, unless the script has emptied the directory since."""
        return _last_stages.get(self._directory) if self._stored else None

    def _own_differences(self) -> list[str]:
        return [*self._differences, *([] if self._is_known_stage else self._other_settings)]

    def _is_asked_to_resume(self) -> bool:
        return self._has_resume_option or is_restart(self._stored.get("job", ()), self._record["job"])

    def _has_successor(self) -> bool:
        """Whether the script has a later run to come to, which will do its own checks."""
        is_earlier_stage = self._stage is not None and self._stage.place < len(self._record["stages"]) - 1
        return is_earlier_stage or rundir.has_unfinished_successor(self._directory)

    def _is_other_script(self) -> bool:
        was, now = self._stored["script"], self._record["script"]
        if not was or not now or was["path"] == now["path"] or was["from_run"] == now["from_run"]:
            return False
        has_moved = not Path(was["path"]).exists() and not (self._directory.resolve() / was["from_run"]).exists()
        has_same_name, has_same_text = was["name"] == now["name"], was["digest"] == now["digest"]
        return not (has_same_name or has_same_text) if has_moved else not (has_same_name and has_same_text)


def this_start() -> list[list[str | None]]:
    """The job of this process, and which of its starts this is."""
    return [[*map(os.environ.get, pair)] for pair in _STARTS]


def is_restart(was: Any, now: Any) -> bool:
    """Whether two results of `this_start` are different starts of one job, as after a restart by dtf or Slurm."""
    return any(job and job == same and start != again for (job, start), (same, again) in zip(was, now, strict=False))


def _some(items: list[str], separator: str, most: int = 8) -> str:
    return separator.join(items[:most]) + (f"{separator}and {len(items) - most} more" if len(items) > most else "")


def _is_longer(now: list[int | None], was: list[int | None] | None) -> bool:
    """Whether a run's length has grown. A length is a list of steps and epochs, of which one is given."""
    return not was or any(new is not None and (old is None or new > old) for new, old in zip(now, was, strict=True))


def _arguments(directory: Path) -> dict[str, str]:
    """A digest of each option's values, as those may be secrets."""
    if "ipykernel" in sys.modules:  # They are the kernel's.
        return {}
    values: dict[str, list[str]] = {}
    name = positional = "positional"
    for word in sys.argv[1:]:
        if match := _OPTION.fullmatch(word):
            name = match[1] or match[3]
            values.setdefault(name, []).extend(filter(None, [match[2], match[4]]))
        else:
            values.setdefault(name, []).append(word)
        if match and (match[2] or match[4]):
            name = positional
    # The run's own directory has another path once it has moved.
    own = os.path.realpath(directory)
    values = {name: [word for word in words if os.path.realpath(word) != own] or [""] for name, words in values.items()}
    return {
        name: rundir.short_digest(json.dumps(words).encode())
        for name, words in values.items()
        if name not in ("--local-rank", "--local_rank")
    }


def _code(script: rundir.Script | None) -> dict[str, str]:
    """Digests of the script, of the modules that it has imported from its folder, and of its configuration files."""
    if script is None:
        return {}
    digests = {Path(script.path).name: script.digest}
    for name, path in islice(_project_files(Path(script.path).parent), _MOST_FILES):
        with suppress(OSError):
            digests.setdefault(name, rundir.short_digest(path.read_bytes()))
    return digests


def _project_files(folder: Path) -> Iterator[tuple[str, Path]]:
    for word in sys.argv[1:]:
        if word.endswith(_CONFIGURATION) and (path := Path(word.rpartition("=")[2])).is_file():
            yield path.name, path
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.endswith(".py") and file.startswith(f"{folder}/"):
            is_installed = "-packages/" in file or file.startswith(f"{sys.base_prefix}/lib")
            if not is_installed and name.partition(".")[0] != "dtf":
                yield file.removeprefix(f"{folder}/"), Path(file)
