"""What the torch and JAX checkpointers share: their interface, and the checks that keep NaN out of checkpoints."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from dtf.checkpoint.format import finite
from dtf.checkpoint.manager import CheckpointManager, StepDecision
from dtf.checkpoint.save_policy import Place
from dtf.checkpoint.search import ResumePoint
from dtf.errors import Diverged
from dtf.metrics.history import MOST_BAD_STEPS, bad_steps
from dtf.rpc import control


class BaseCheckpointer(ABC):
    """Moves one framework's state to and from a `CheckpointManager`, which decides when and where it is stored."""

    def __init__(self, manager: CheckpointManager) -> None:
        self.manager, self._job = manager, control.current()
        #: What was not finite in the state that the run began with, such as a mask.
        self._expected: finite.NonFinite = {}

    @property
    def writes_checkpoints(self) -> bool:
        """False where another island saves."""
        return True

    @property
    def stop_notice(self) -> str | None:
        """How the log line begins that reports a stop by a signal. None for no line."""
        return "Stopped"

    @abstractmethod
    def save(self, step: int, loop: dict[str, Any], *, wait: bool = False, place: Place = "disk") -> None:
        """Save the state after `step` steps, with the loop's own state. Without `wait`, write in the background."""

    def end_step(self, step: int, *, stop: bool) -> StepDecision:
        """Agree among the ranks on what to do after `step` steps. Raise if the run has diverged."""
        decision = self.manager.end_step(step, stop=stop, is_saver=self.writes_checkpoints)
        if decision.has_bad_loss:
            self.require_finite(step)
        return decision

    def end_loop(self, wait: Callable[[], None], *exception: Any) -> None:
        """Undo `manager.start_loop`, given the arguments of `__exit__`. `wait` waits for the last checkpoint."""
        if exception[0] is None:
            self.manager.finish_loop(wait)
        else:
            self.manager.abort_loop(*exception)

    @abstractmethod
    def _scan(self) -> finite.NonFinite:
        """What is not finite in this rank's part of the state."""

    def _scan_all_ranks(self) -> finite.NonFinite:
        found: finite.NonFinite = self._job.gather_and_broadcast("the check for NaN", self._scan(), finite.union)
        return found

    def require_finite(self, step: int) -> None:
        """End a run that has diverged. It comes before each save, so that no good checkpoint gives way to a bad one."""

        def check(sent: list[finite.NonFinite]) -> finite.NonFinite:
            if problem := finite.first_new(found := finite.union(sent), self._expected):
                problem = f"After {step} steps, the state of {problem}"
            elif len(steps := bad_steps()) >= MOST_BAD_STEPS:
                problem = f"The loss has not been finite for {MOST_BAD_STEPS} steps in a row, from step {steps[0]}"
            else:
                return finite.union([finite.infinities(self._expected), found])  # A NaN that has gone may not return.
            bad_steps().clear()  # The script may go on to another run.
            last = self.manager.last_saved_step()
            good = f"The last good checkpoint is {self.manager.label_of(last)}" if last >= 0 else "It has no checkpoint"
            good = good if self.writes_checkpoints else "Another island saves it"
            raise Diverged(
                f"{problem}, so the run stops and saves no more. {good}. "
                "Lower the learning rate, clip the gradients or look for bad data, and start it again."
            )

        self._expected = self._job.gather_and_broadcast("the check for NaN", self._scan(), check)

    def _expect_as_stored(self, found: ResumePoint) -> None:
        """Once `found` is loaded. A checkpoint with no record of what to expect was not checked when it was written."""
        if (stored := found.state["values"].get(finite.EXPECTED)) is not None:
            self._expected = finite.union([stored, finite.infinities(self._expected)])
        elif problem := finite.first_new(self._scan_all_ranks(), self._expected):
            raise Diverged(
                f"In {self.manager.label_of(found.step)}, the state of {problem}. Move that checkpoint away, to go on "
                "from an earlier one. `dtf checkpoint verify` shows which are finite."
            )
