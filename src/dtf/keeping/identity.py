"""Whose run a checkpoint belongs to: the script, its arguments and its data."""

import hashlib
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from dtf import rundir
from dtf.errors import UsageError
from dtf.keeping.fingerprint import Fingerprint, is_other_data
from dtf.link import control
from dtf.log import get_logger

_FIX = "Use another directory for a new run, or pass allow_changes=True to go on with this one."
_KEY = "identity"
_OPTION = re.compile(r"(--[A-Za-z][\w.-]*|-[A-Za-z])(?:=(.*))?|([A-Za-z_+][\w.]*)=([^=].*)", re.DOTALL)
_CONFIGURATION = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin")
_MOST_FILES = 200

#: The seed that the script had set for each run of this process, by its directory and the digest of its settings.
_seeds: dict[tuple[Path, str], int] = {}

log = get_logger()


class Identity:
    """Keeps a script from taking another's checkpoint or result for its own. All ranks call its methods together."""

    def __init__(self, *, allow_changes: bool) -> None:
        self.allows_changes = allow_changes
        self._record: dict[str, Any] = {}
        self._stored: Mapping[str, Any] = {}
        self._directory = Path()
        self._is_asked_to_resume = self._is_earlier_stage = False
        self._differences: list[str] = []
        self._edited: list[str] = []

    def describe(self, directory: Path, data: Mapping[str, Fingerprint]) -> None:
        """Record this process as the user of `directory`. Rank 0's `data` counts, by the name of each data set."""

        def on_first_rank() -> Any:
            script = rundir.Script.running(directory)
            program = {"script": script and asdict(script), "arguments": _arguments(directory), "code": _code(script)}
            return {**program, "data": data, "stages": []}, rundir.RESUME in os.environ

        self._directory = directory
        self._record, self._is_asked_to_resume = control.current().on_first("the start of the run", on_first_rank)

    def state(self) -> dict[str, Any]:
        """For the loop's state in a checkpoint."""
        return {_KEY: self._record} if self._record else {}

    def require_same_run(self, where: str, loop: Mapping[str, Any], *, compares_data: bool = True) -> None:
        """Refuse the checkpoint of another script or of other data. `loop` is from that checkpoint."""
        was, now = loop.get(_KEY, {}), self._record
        self._stored, self._differences, self._edited = was, [], []
        if not was or not now:
            return
        if control.current().on_first("the start of the run", self._is_other_script):
            self.require_allowed(where, f"was started by {was['script']['path']}, not by {now['script']['path']}")
        if compares_data and any(is_other_data(was["data"].get(name, []), data) for name, data in now["data"].items()):
            self.require_allowed(where, "was trained on other data")
        names = sorted({*was["arguments"], *now["arguments"]})
        if other := [name for name in names if was["arguments"].get(name) != now["arguments"].get(name)]:
            self._differences.append(f"other command-line arguments ({', '.join(other)})")
        self._edited = [name for name, digest in now["code"].items() if was["code"].get(name, digest) != digest]

    def require_allowed(self, where: str, change: str) -> None:
        """`change` completes "The run ..."."""
        if not self.allows_changes:
            raise UsageError(f"The run in {where} {change}. {_FIX}")
        log.warning("The run %s.", change)

    def note_settings(self, settings: Any, differences: list[str]) -> None:
        """All else that the script gives, as plain values, and how that differs from the checkpoint's run.

        A script may train in stages, with several runs in one directory. When it restarts, the checkpoint is
        from a later stage than its first run's. So the settings of each stage of the same command are kept.
        """
        stages = [] if self._differences else self._stored.get("stages", [])
        digest = _digest(repr(settings).encode())
        self._is_earlier_stage = digest in stages
        self._record["stages"] = stages if self._is_earlier_stage else [*stages, digest]
        self._differences += differences
        # Only within a process, since a script may choose another seed each time that it starts.
        seed = control.current().on_first("the start of the run", _script_seed)
        if seed is not None and (first := _seeds.setdefault((self._directory, digest), seed)) != seed and self._stored:
            self._is_earlier_stage = False
            self._differences.append(f"torch's seed {first} (now {seed})")

    def require_own_result(self, where: str) -> None:
        """For a run with no step to take: refuse to present the checkpoint as the result of something else."""
        differences = [] if self._is_earlier_stage else self._differences
        if self._edited and not self._is_asked_to_resume:
            differences = [*differences, f"other code ({_some(self._edited, ', ')})"]
        self._differences, self._edited = [], []
        if differences:
            self.require_allowed(where, f"has no step left to take, and was trained with {_some(differences, '; ')}")

    def go_on(self) -> None:
        """Once the checkpoint has been accepted, or there is none: log the differences, and sign the directory."""
        if self._differences:
            log.warning("The run had %s. It goes on with what the script gives now.", _some(self._differences, "; "))
        if self._edited:
            log.info("The code has been edited since the checkpoint: %s.", _some(self._edited, ", "))
        if control.current().rank == 0:
            rundir.note_script(self._directory)

    def _is_other_script(self) -> bool:
        was, now = self._stored["script"], self._record["script"]
        if not was or not now or was["path"] == now["path"] or was["from_run"] == now["from_run"]:
            return False
        has_moved = not Path(was["path"]).exists() and not (self._directory.resolve() / was["from_run"]).exists()
        has_same_name, has_same_text = was["name"] == now["name"], was["digest"] == now["digest"]
        return not (has_same_name or has_same_text) if has_moved else not (has_same_name and has_same_text)


def _some(items: list[str], separator: str, most: int = 8) -> str:
    return separator.join(items[:most]) + (f"{separator}and {len(items) - most} more" if len(items) > most else "")


def _script_seed() -> int | None:
    """The last seed of torch's generator, unless it is one of the 63-bit ones that dtf gives it."""
    seed = sys.modules["torch"].initial_seed() if "torch" in sys.modules else None
    return seed if seed is not None and seed < 1 << 32 else None


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:8]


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
        name: _digest(json.dumps(words).encode())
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
            digests.setdefault(name, _digest(path.read_bytes()))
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
