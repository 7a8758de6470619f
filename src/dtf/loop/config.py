"""What a `Run` of any framework is given. It decides the samples, so all ranks and every resume must agree on it."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dtf import rundir
from dtf.checkpoint.identity import InitialWeights, RunIdentity
from dtf.data.fingerprint import Fingerprint
from dtf.data.schedule import Schedule
from dtf.errors import UsageError, require_int
from dtf.rpc import control

#: In the loop's state: the key of the job in which `run.stop()` made the checkpoint.
STOPPED_IN = "stopped in"


class RunConfig:
    """The length of a run, the settings that decide its samples, and the checks that a resume makes of them.

    A run calls `describe`, then `require_unchanged` if there is a checkpoint, then `begin`, and saves `state()`.
    After its loop it calls `end`.
    """

    def __init__(
        self,
        steps: int | None,
        epochs: int | None,
        batch_size: int | None,
        seed: int,
        shuffle: bool,
        checkpoint_every: int | None,
        allow_changes: bool,
        has_data: bool,
        drop_last: bool = False,
    ) -> None:
        if (steps is None) == (epochs is None) or (not has_data and steps is None):
            raise UsageError("Give Run either steps= or epochs=; without a data set, steps=.")
        self.steps = None if steps is None else require_int("steps", steps, 0)
        self.epochs = None if epochs is None else require_int("epochs", epochs, 0)
        self.batch_size = require_int("batch_size", batch_size) if has_data or batch_size is not None else None
        self.seed, self.shuffle, self.drop_last = require_int("seed", seed, 0), bool(shuffle), bool(drop_last)
        self.checkpoint_every = None if checkpoint_every is None else require_int("checkpoint_every", checkpoint_every)
        self.identity = RunIdentity(allow_changes=allow_changes)
        self.directory = Path()
        #: Set it once the data set is open. A stream has none.
        self.data_length: int | None = None

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that decide the samples, as checkpoints store them."""
        own = {"seed": self.seed, "batch_size": self.batch_size, "shuffle": self.shuffle, "drop_last": self.drop_last}
        return {**own, "data length": self.data_length}

    def schedule(self, batch_size: int, rank: int, size: int) -> Schedule:
        """Which samples that rank takes in each step."""
        return Schedule(batch_size, None, self.seed, self.shuffle, self.epochs, rank, size, drop_last=self.drop_last)

    def claim_directory(self, directory: str | os.PathLike[str] | None) -> str | os.PathLike[str] | None:
        """Set `directory`, and return the path or URL for the checkpoints."""
        self.directory = rundir.claim(directory, "metrics", "checkpoints")
        return directory if rundir.is_url(directory) else self.directory

    def require_alike(self, **more: Any) -> None:
        """Raise unless all ranks have the same settings, and the same `more`."""
        rule = "Run must be the same on every rank, with the whole data set"
        control.current().require_same("the start of the run", f"given {self.settings | more}", rule)

    def describe(self, data: Fingerprint, collated: Fingerprint | None = None) -> None:
        """Before a resume, on all ranks: record the script and its arguments, with rank 0's fingerprint of the data."""
        self.identity.describe(self.directory, {"dataset": (data, collated or [])})

    def state(self) -> dict[str, Any]:
        """The settings and the run's identity, for the loop's state in a checkpoint."""
        return {"settings": self.settings, **self.identity.state()}

    def require_unchanged(self, where: str, loop: Mapping[str, Any], *, has_fresh_data: bool = False) -> None:
        """Refuse the checkpoint of another script, or of other samples. `loop` is from that checkpoint."""
        if "settings" not in loop:
            raise UsageError(f"{where} was saved by a plain loop, not by a Run. Use another directory.")
        was = {"drop_last": False, **loop["settings"]}  # Earlier releases did not store it.
        changes = ", ".join(f"{key} {was[key]} (now {now})" for key, now in self.settings.items() if was[key] != now)
        if changes and not has_fresh_data:
            self.identity.require_allowed(where, f"had {changes}")
        compares_data = was["data length"] == self.data_length and not has_fresh_data
        self.identity.require_same_run(where, loop, compares_data=compares_data)

    def begin(
        self,
        where: str,
        done: int,
        loop: Mapping[str, Any] | None,
        *,
        has_steps_left: bool,
        given: Any = None,
        weights: InitialWeights | None = None,
        differences: Sequence[str] = (),
    ) -> None:
        """After `require_unchanged`, or with no `loop` for a new run: refuse a finished run that is not this one.

        `given` is what else the script has set, in plain values. `differences` complete "The run had ...".
        """
        differences = list(differences)
        if loop and self.steps and done > self.steps:
            differences.append(f"{done} steps (now {self.steps})")
        if loop and self.epochs and loop["position"].get("epoch", 0) >= self.epochs:
            differences.append(f"more than {self.epochs} epoch(s)")
        self.identity.note_settings([self.steps, self.epochs], given, weights or InitialWeights(), differences)
        if loop and has_steps_left:
            self.identity.require_same_trial(where, was_stopped=STOPPED_IN in loop)
        elif loop:
            self.identity.require_own_result(where)
        self.identity.go_on()
        if has_steps_left:
            self.end(0)

    def end(self, done: int) -> None:
        """Record that the loop has ended after that many steps."""
        if control.current().rank == 0:
            rundir.note_end(self.directory, done)
