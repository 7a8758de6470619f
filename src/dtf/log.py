"""Logging to stderr, from rank 0 unless asked."""

import logging
import os
import sys
from pathlib import Path

from dtf.cluster.placement import rank_in
from dtf.errors import UsageError

_COLOURS = {logging.WARNING: "33", logging.ERROR: "31", logging.CRITICAL: "1;31"}
_is_launcher = False


def launcher_rank() -> int:
    """This process's rank as its launcher gave it; known before `dtf.init()`."""
    return 0 if _is_launcher else rank_in(os.environ)


def speak_as_launcher() -> None:
    """Logs as rank 0 from now on: this process only starts ranks, whatever an outer launcher's variables say."""
    global _is_launcher
    _is_launcher = True


def terminal_columns() -> int | None:
    """The width of the terminal on which stderr ends up, or None if it ends up elsewhere."""
    if os.environ.get("TERM") == "dumb":
        return None
    if os.environ.get("DTF_TERMINAL", "").isdecimal():  # Set by the supervisor, whose pipe we write to.
        return int(os.environ["DTF_TERMINAL"])
    try:
        return (os.get_terminal_size(sys.stderr.fileno()).columns or 80) if sys.stderr.isatty() else None
    except (OSError, ValueError):
        return None


def wants_colour() -> bool:
    """Whether stderr ends up on a terminal, and NO_COLOR is not set."""
    return not os.environ.get("NO_COLOR") and terminal_columns() is not None


class _Handler(logging.Handler):
    """Writes labelled messages to stderr, and leaves out those of other ranks than 0 unless asked."""

    copy: Path | None = None

    def __init__(self, all_ranks: bool) -> None:
        super().__init__()
        self.all_ranks = all_ranks

    def emit(self, record: logging.LogRecord) -> None:
        rank = launcher_rank()
        all_ranks = self.all_ranks or os.environ.get("DTF_LOG_RANKS") == "all"
        if rank != 0 and not all_ranks and record.levelno < logging.ERROR:
            return
        try:
            label = record.name + (f" (rank {rank})" if all_ranks or rank != 0 else "")
            if record.levelno != logging.INFO:
                label += f" {record.levelname.lower()}"
            text = self.format(record)
            shown = f"\x1b[{_COLOURS.get(record.levelno, '2')}m{label}:\x1b[0m" if wants_colour() else f"{label}:"
            # sys.stderr is looked up each time, because the progress bar and notebooks replace it.
            sys.stderr.write(f"{shown} {text}\n")
            sys.stderr.flush()
            if _Handler.copy is not None and _Handler.copy.parent.is_dir():
                with _Handler.copy.open("a", encoding="utf-8") as file:
                    file.write(f"{label}: {text}\n")
        except OSError:  # As on a full disk, of which the next checkpoint will tell.
            return
        except Exception:
            self.handleError(record)


def get_logger(name: str = "dtf", *, all_ranks: bool = False) -> logging.Logger:
    """A standard logger that writes to stderr on rank 0. Errors are written on every rank.

    `all_ranks=True`, or `DTF_LOG_RANKS=all`, logs on every rank. `DTF_LOG_LEVEL` sets the level.
    """
    logger = logging.getLogger(name)
    for handler in logger.handlers:
        if isinstance(handler, _Handler):
            handler.all_ranks |= all_ranks
            return logger
    level = (os.environ.get("DTF_LOG_LEVEL") or "info").upper()
    if level not in ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"):
        raise UsageError(f"DTF_LOG_LEVEL is {level.lower()!r}; set it to debug, info, warning or error.")
    logger.setLevel(level)
    logger.addHandler(_Handler(all_ranks))
    logger.propagate = False
    return logger


def copy_messages_to(path: Path) -> None:
    """Also append every message to `path`, for ranks whose output no supervisor keeps."""
    _Handler.copy = path
