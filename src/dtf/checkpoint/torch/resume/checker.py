"""Changes in mid-run that no checkpoint can restore, such as a layer that was replaced by one of another class.

A script may make them again by itself, as one does that checks `step >= 100` in every step. So a resume is refused
only once its first step has shown that the script does not, and before anything is saved.
"""

from collections.abc import Mapping
from typing import Any

from dtf.checkpoint.identity import RunIdentity
from dtf.checkpoint.torch.contents import state_label
from dtf.checkpoint.torch.resume.initial import InitialSettings
from dtf.checkpoint.torch.resume.monitor import OptimizerMonitor
from dtf.checkpoint.torch.resume.restore import RestorePlan, describe_changes
from dtf.checkpoint.torch.resume.schedules import position_of
from dtf.errors import UsageError
from dtf.log import get_logger
from dtf.rpc import control

log = get_logger()


class ResumeChecker:
    """Warns when such a change is first saved, and checks a resume for it. All ranks call `check` together."""

    def __init__(self, identity: RunIdentity, where: str) -> None:
        self._identity, self._where = identity, where
        self._expected: dict[str, Any] = {}
        self._at_start: dict[str, dict[str, str]] = {}
        #: The schedulers whose first steps are checked: each with its position, and whether that is a guess.
        self._schedulers: list[tuple[Any, int, bool]] = []
        self._step = 0
        self._has_warned = False

    def warn(self, models: Mapping[str, Any], step: int) -> None:
        """Warn once if the changes that are being saved, by each model's label, cannot be restored."""
        for label, changes in models.items():
            if changes["structure"] and not self._has_warned:
                self._has_warned = True
                log.warning(
                    "By step %d the script has changed the layers of the %s (%s). A checkpoint cannot repeat that, so "
                    "a resume or a restart is refused unless the script builds them so again.",
                    step,
                    label,
                    describe_changes(changes["structure"]),
                )

    def expect(self, plan: RestorePlan, start: InitialSettings, step: int) -> None:
        """Before a load: note the changes that the script must make again, and refuse those that it cannot."""
        if plan.new_state and plan.dropped_state:
            old, new = state_label(plan.dropped_state[0]), state_label(plan.new_state[0])
            self._identity.require_allowed(self._where, f"has saved {old}, while the script gives {new} in its place")
        for label in plan.unknown_functions():
            self._refuse(
                f"The script gave the {label} a new function in mid-run, which a checkpoint cannot hold.",
                "Give LambdaLR all its functions at the start, with a parameter group for each, even an empty one.",
            )
        expected = plan.unrestored()
        if expected["unlisted"] or any([*expected["structure"].values(), *expected["flags"].values()]):
            self._expected, self._step = expected, step
            self._at_start = {label: layers.facts() for label, layers in start.layers.items()}

    def expect_schedulers(self, guessed: list[Any], adopted: list[Any], step: int) -> None:
        """After a load: note the schedulers whose first steps are to be checked.

        dtf has stepped the `guessed` ones once for each step, and has found the `adopted` ones without being given
        them.
        """
        self._step = step
        for scheduler in (*guessed, *adopted):
            if position := position_of(scheduler):
                self._schedulers.append((scheduler, position, any(scheduler is other for other in guessed)))

    def check_schedulers(self, step: int) -> None:
        """Refuse a scheduler that the script steps otherwise than dtf has assumed. Call it after each step.

        It takes two steps to tell a scheduler that moves once an epoch from one that moves every step.
        """
        taken, checked = step - self._step, self._schedulers
        self._schedulers = checked if taken == 1 else []
        for scheduler, position, is_guess in checked:
            kind, moved = type(scheduler).__name__, (position_of(scheduler) or 0) - position
            if is_guess and moved != taken:
                self._refuse(
                    f"The script has a new {kind}, and has stepped it {moved} time(s) in {taken} step(s), so dtf "
                    "cannot tell how often it would have been stepped before.",
                    "Step it once in each step, with its lengths counted in steps.",
                )
            elif taken == 1 and min(position, self._step) > 1 and moved >= position:
                self._refuse(
                    f"The script has stepped its {kind} to the checkpoint's step, where dtf had put it already.",
                    "Leave that out.",
                )

    def check(self, start: InitialSettings, monitor: OptimizerMonitor, *, has_stepped: bool) -> None:
        """Refuse the resume if the script has not made the expected changes again.

        Call it after the first resumed step, or at the end of a loop that had none.
        """
        expected, self._expected = self._expected, {}
        if not expected:
            return
        positions = monitor.unlisted_positions(only_moved=False)
        for kind, position in expected["unlisted"].items() if has_stepped else ():
            if positions.get(kind, 0) < max(position, 2):
                self._refuse(
                    f"The script steps a {kind} that no checkpoint holds, so its schedule has started again.",
                    "Give it to dtf as the scheduler.",
                )
        for label, structure in expected["structure"].items():
            # A layer may make an attribute at its first call.
            pairs = {name: pair for name, pair in structure.items() if has_stepped or pair[0]}
            pairs |= expected["flags"][label] if has_stepped else {}
            live, before = start.layers[label].facts(), self._at_start[label]
            made = [
                name for name, (_, now) in pairs.items() if live.get(name) == now or live.get(name) != before.get(name)
            ]
            anywhere = control.current().gather_and_broadcast(
                "the check of a resume", made, lambda sent: sorted(set().union(*sent))
            )
            if missing := {name: pair for name, pair in pairs.items() if name not in anywhere}:
                self._refuse(
                    f"Before step {self._step} the script had changed the {label} ({describe_changes(missing)}), which "
                    "a checkpoint cannot repeat, and it has not done so again.",
                    "Make that change in every step from the first that needs it, with >= in place of ==.",
                )

    def _refuse(self, problem: str, fix: str) -> None:
        if not self._identity.allows_changes:
            raise UsageError(f"{self._where} cannot be resumed. {problem} {fix} Or pass allow_changes=True.")
        log.warning("%s", problem)
