"""`keep_best`: follows one metric, so that the checkpoint with its best value is saved and kept."""

import re
from typing import Any

from dtf.checkpoint.manager import CheckpointManager
from dtf.errors import UsageError
from dtf.log import get_logger
from dtf.metrics.values import Entry, average, resolve
from dtf.rpc import control

#: A metric's name, alone if lower is better, or with "min" or "max".
KeepBest = str | tuple[str, str] | None

_KEY = "best"
#: Earlier records are remembered in case the newer checkpoints could not be written.
_MOST_RECORDS = 32
_OFTEN_MAXIMISED = re.compile(
    r"""(?<![a-z])(accura|auc|auroc|f1|bleu|rouge|reward|score|precision|recall|success|exact.?match|win.?rate
        | (acc|m?iou|dice|psnr|ssim|ndcg|mrr|map|r2|top.?\d|pass@\d|returns?)(?![a-z]))""",
    re.IGNORECASE | re.VERBOSE,
)
_OFTEN_MINIMISED = re.compile(r"loss|(?<![a-z])err(ors?)?(?![a-z])", re.IGNORECASE)

log = get_logger()


def is_often_maximised(metric: str) -> bool:
    """Whether a metric's name suggests that higher is better."""
    return _OFTEN_MAXIMISED.search(metric) is not None and not _OFTEN_MINIMISED.search(metric)


class BestCheckpoint:
    """Tells the storage which checkpoint has the best value of a metric. All ranks call its methods together."""

    def __init__(self, keep_best: str | tuple[str, str], manager: CheckpointManager) -> None:
        match keep_best:
            case str() if is_often_maximised(keep_best):
                raise UsageError(
                    f"keep_best={keep_best!r} would keep the lowest value. Say which is best: "
                    f"keep_best=({keep_best!r}, 'max') or ({keep_best!r}, 'min')."
                )
            case str():
                self._name, self._mode = keep_best, "min"
            case (str(), "min" | "max"):
                self._name, self._mode = keep_best
            case _:
                raise UsageError(f"keep_best is a metric's name, or that with 'min' or 'max', not {keep_best!r}.")
        self._manager = manager
        #: The finished steps and the value, at each time that the metric improved.
        self._records: list[list[Any]] = []

    @property
    def label(self) -> str | None:
        """The path or URL of the best checkpoint so far."""
        return self._manager.label_of(self._records[-1][0]) if self._records else None

    def state(self) -> dict[str, Any]:
        """The entry for the loop's state in a checkpoint."""
        return {_KEY: {"metric": [self._name, self._mode], "records": list(self._records)}}

    def resume(self, loop: dict[str, Any] | None) -> None:
        """Go on with the records of a checkpoint's `loop` state, as far as this directory has their checkpoints."""
        stored = (loop or {}).get(_KEY)
        if not stored or stored["metric"] != [self._name, self._mode]:
            return
        present = self._manager.steps()
        self._keep([record for record in stored["records"] if record[0] in present])
        if self._records[-1:] != stored["records"][-1:]:
            step = stored["records"][-1][0]
            log.warning("%s lacks step %d, whose %s was the best so far.", self._manager.label, step, self._name)

    def note_step(self, done: int, entries: list[Entry]) -> bool:
        """Whether this rank's `entries` and the others' improve on the best. It waits for the metric's device."""

        def mean(sent: list[list[Entry]]) -> Any:
            value = average([entry for theirs in sent for entry in theirs]).get(self._name)
            if not isinstance(value, int | float | None):
                raise UsageError(f"keep_best needs {self._name} to be one number, not {value!r}.")
            return value

        own = resolve([entry for entry in entries if entry[0] == self._name])
        value = control.current().gather_and_broadcast(f"the end of step {done - 1}, for keep_best", own, mean)
        if value is None:
            return False
        if self._records and (value >= self._records[-1][1] if self._mode == "min" else value <= self._records[-1][1]):
            return False
        self._keep([*self._records, [done, value]][-_MOST_RECORDS:])
        return True

    def report(self) -> None:
        """At the end of the loop: name the best checkpoint, or warn that there is none."""
        if self._records:
            log.info("The best %s was %.6g, in %s.", self._name, self._records[-1][1], self.label)
        else:
            log.warning("No step has logged a number as %s, which keep_best needs. Use step.log.", self._name)

    def _keep(self, records: list[list[Any]]) -> None:
        self._records = records
        self._manager.storage.best_steps = [step for step, _ in records]
