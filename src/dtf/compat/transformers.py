"""Logs the metrics of Transformers' Trainer to a History, and so to its trackers and the dashboard."""

from typing import Any

from transformers import TrainerCallback

from dtf.metrics.history import History

_NAMES = {"learning_rate": "lr"}


class HistoryCallback(TrainerCallback):
    """Logs a Trainer's metrics to a History. Give it to the Trainer on every rank.

    With no `history`, each `train()` gets a new History in the launch's directory.
    """

    def __init__(self, history: History | None = None) -> None:
        #: The History that it writes to.
        self.history, self._is_own = history, history is None
        #: The steps of an earlier `train()` in the same History.
        self._offset = 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._is_own:
            if self.history:
                self.history.close()
            self.history = History(steps=state.max_steps)
        elif self.history and self.history.last_step is not None:
            self._offset = self.history.last_step + 1 - state.global_step

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._log(state, samples=args.train_batch_size * args.gradient_accumulation_steps * args.world_size)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any] | None = None, **_: Any) -> None:
        self._log(state, **{_NAMES.get(name, name): value for name, value in (logs or {}).items()})

    def _log(self, state: Any, /, **values: Any) -> None:
        """Trainer counts the steps that are done, and History from 0. An evaluation may come after the end."""
        if self.history and not self.history.closed:
            self.history.log(max(self.history.last_step or 0, self._offset + state.global_step - 1), **values)
