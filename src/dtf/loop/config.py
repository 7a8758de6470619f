"""What a `Run` of any framework is given. It decides the samples, so all ranks and every resume must agree on it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dtf import rundir
from dtf.errors import UsageError, require_int
from dtf.keeping.fingerprint import Fingerprint
from dtf.keeping.identity import Identity, Weights
from dtf.keeping.stops import was_stopped
from dtf.link import control
from dtf.sampling.schedule import Schedule


class Course:
    """The length of a run, the settings that decide its samples, and the checks that a resume makes of them.

    A run calls `describe`, then `require_unchanged` if there is a checkpoint, then `begin`, and saves `state()`.
    After its loop it calls `end`.
    """

    def __init__(
        self,
        *,
        has_data: bool,
        steps: int | None,
        epochs: int | None,
        batch_size: int | None,
        seed: int,
        shuffle: bool,
        checkpoint_every: int | None,
        allow_changes: bool,
    ) -> None:
        if (steps is None) == (epochs is None) or (not has_data and steps is None):
            raise UsageError("Give Run either steps= or epochs=; without a data set, steps=.")
        self.steps = None if steps is None else require_int("steps", steps, 0)
        self.epochs = None if epochs is None else require_int("epochs", epochs, 0)
        self.batch_size = require_int("batch_size", batch_size) if has_data or batch_size is not None else None
        self.seed, self.shuffle = require_int("seed", seed, 0), bool(shuffle)
        self.checkpoint_every = None if checkpoint_every is None else require_int("checkpoint_every", checkpoint_every)
        self.identity = Identity(allow_changes=allow_changes)
        self._directory = Path()
        #: Set it once the data set is open. A stream has none.
        self.data_length: int | None = None

    @property
    def settings(self) -> dict[str, Any]:
        """As checkpoints hold them."""
        own = {"seed": self.seed, "batch_size": self.batch_size, "shuffle": self.shuffle}
        return {**own, "data length": self.data_length}

    def schedule(self, batch_size: int, rank: int, size: int) -> Schedule:
        return Schedule(batch_size, None, self.seed, self.shuffle, self.epochs, rank, size)

    def require_alike(self, **more: Any) -> None:
        """All ranks call it together."""
        rule = "Run must be the same on every rank, with the whole data set"
        control.current().require_same("the start of the run", f"given {self.settings | more}", rule)

    def describe(self, directory: Path, data: Fingerprint, collated: Fingerprint | None = None) -> None:
        """Before a resume, on all ranks: record the script and its arguments, with rank 0's fingerprint of the data."""
        self._directory = directory
        self.identity.describe(directory, {"dataset": (data, collated or [])})

    def state(self) -> dict[str, Any]:
        """For the loop's state in a checkpoint."""
        return {"settings": self.settings, **self.identity.state()}

    def require_unchanged(self, where: str, loop: Mapping[str, Any]) -> None:
        """Refuse the checkpoint of another script, or of other samples. `loop` is from that checkpoint."""
        if "settings" not in loop:
            raise UsageError(f"{where} was saved by a plain loop, not by a Run. Use another directory.")
        was = loop["settings"]
        changes = ", ".join(f"{key} {was[key]} (now {now})" for key, now in self.settings.items() if was[key] != now)
        if changes:
            self.identity.require_allowed(where, f"had {changes}")
        self.identity.require_same_run(where, loop, compares_data=was["data length"] == self.data_length)

    def begin(
        self,
        where: str,
        done: int,
        loop: Mapping[str, Any] | None,
        *,
        has_steps_left: bool,
        given: Any = None,
        weights: Weights | None = None,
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
        self.identity.note_settings([self.steps, self.epochs], given, weights or Weights(), differences)
        if loop and has_steps_left:
            self.identity.require_same_trial(where, was_stopped=was_stopped(loop))
        elif loop:
            self.identity.require_own_result(where)
        self.identity.go_on()
        if has_steps_left:
            self.end(0)

    def end(self, done: int) -> None:
        """Record that the loop has ended after that many steps."""
        if control.current().rank == 0:
            rundir.note_end(self._directory, done)
