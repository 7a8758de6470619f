"""A run's progress: a bar on a terminal, and plain lines anywhere else."""

import math
import sys
import time
from collections import deque
from typing import TYPE_CHECKING, Any

from dtf.log import get_logger, terminal_columns, wants_colour
from dtf.metrics.columns import number_in
from dtf.rpc.channel import send_to_supervisor

if TYPE_CHECKING:
    from rich.live import Live

_BAR_EVERY_S = 0.2
_LINE_EVERY_S = 10.0
#: A line also gives the latest values of a few other names, which are the script's.
_MEASURED = {"step", "epoch", "samples", "loss", "lr", "grad_norm", "seconds", "wait_seconds", "bytes_sent", "tokens"}
_MEASURED |= {"samples_per_second", "tokens_per_second", "flops", "mfu", "memory_bytes", "gpu_utilization"}
_MOST_LOGGED = 4

log = get_logger()


class Progress:
    """Shows the step, the loss, the speed and the time left, from the records that it is given."""

    def __init__(self, total: int | None) -> None:
        self._total = total
        self._on_terminal = terminal_columns() is not None
        self._every_s = _BAR_EVERY_S if self._on_terminal else _LINE_EVERY_S
        #: The time, the steps done and the samples seen, at each of the last few updates of the display.
        self._snapshots: deque[tuple[float, int, int]] = deque(maxlen=50 if self._on_terminal else 2)
        self._done = 0
        self._samples = 0
        self._loss: float | None = None
        self._logged: dict[str, float] = {}
        self._updated_at = 0.0
        self._live: Live | None = None

    def update(self, record: dict[str, Any]) -> None:
        """Takes in a step's record, and updates the display if that is due."""
        self._done = record["step"] + 1
        if isinstance(record.get("samples"), int):
            self._samples += record["samples"]
        self._loss = math.nan if record.get("loss", 0) is None else number_in(record, "loss")
        for name in record.keys() - _MEASURED:
            if type(record[name]) is float and not name.startswith("islands/"):
                self._logged[name] = record[name]
        self._updated_at = time.monotonic()
        if not self._snapshots or self._updated_at - self._snapshots[-1][0] >= self._every_s:
            self._snapshots.append((self._updated_at, self._done, self._samples))
            if self._on_terminal:
                self._draw()
            else:
                self._print()

    def close(self) -> None:
        """Removes the bar, and prints a last line."""
        if not self._snapshots:
            return
        if self._live is not None:
            self._live.stop()
        if self._on_terminal:
            send_to_supervisor({"kind": "status", "text": ""})
        if self._on_terminal or self._snapshots[-1][1] != self._done:
            self._print()

    def _print(self) -> None:
        logged = sorted(filter(str.isprintable, self._logged))[:_MOST_LOGGED]
        log.info("%s%s", self._describe(), "".join(f"  {name} {self._logged[name]:.4g}" for name in logged))

    def _describe(self) -> str:
        parts = [f"step {self._done}" + (f"/{self._total}" if self._total else "")]
        if self._loss is not None:
            parts.append(f"loss {self._loss:.4g}")
        since, done_then, samples_then = self._snapshots[0]
        if self._done > done_then and self._updated_at > since:
            seconds = self._updated_at - since
            rate = (self._done - done_then) / seconds
            if self._samples:
                parts.append(f"{(self._samples - samples_then) / seconds:,.1f} samples/s")
            else:
                parts.append(f"{rate:,.1f} steps/s")
            if self._total and self._done < self._total:
                minutes, seconds = divmod(round((self._total - self._done) / rate), 60)
                parts.append(f"{minutes // 60}:{minutes % 60:02}:{seconds:02} left")
        return "  ".join(parts)

    def _draw(self) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        text = self._describe()
        columns = (terminal_columns() or 80) - 1
        width = min(30, columns - len(text) - 2)
        if self._total and width >= 5:
            full = min(width, width * self._done // self._total)
            start, stop = ("\x1b[36m", "\x1b[0m") if wants_colour() else ("", "")
            text = f"{start}{'━' * full}{stop}{'─' * (width - full)}  {text}"
        else:
            text = text[:columns]
        # A supervisor draws the bar below the lines of all ranks. With none, Rich keeps it below our own.
        if not send_to_supervisor({"kind": "status", "text": text}):
            if self._live is None:
                console = Console(file=sys.stderr, no_color=not wants_colour())
                self._live = Live(
                    console=console, auto_refresh=False, transient=True, redirect_stdout=sys.stdout.isatty()
                )
                self._live.start()
            self._live.update(Text.from_ansi(text), refresh=True)
