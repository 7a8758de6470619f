"""What a `Run` of any framework is given. It decides the samples, so all ranks and every resume must agree on it."""

from collections.abc import Mapping
from typing import Any

from dtf.errors import UsageError, require_int
from dtf.link import control
from dtf.log import get_logger
from dtf.sampling.schedule import Schedule


class Course:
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
        self._allows_changes = allow_changes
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

    def require_unchanged(self, where: str, loop: Mapping[str, Any]) -> None:
        """`loop` is from the checkpoint."""
        if "settings" not in loop:
            raise UsageError(f"{where} was saved by a plain loop, not by a Run. Use another directory.")
        was = loop["settings"]
        changes = ", ".join(f"{key} {was[key]} (now {now})" for key, now in self.settings.items() if was[key] != now)
        if changes and not self._allows_changes:
            raise UsageError(
                f"The run in {where} had {changes}. Use another directory for a new run, "
                "or pass allow_changes=True to go on with this one."
            )
        if changes:
            get_logger().warning("The run had %s.", changes)
