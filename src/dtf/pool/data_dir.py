"""The data directory of a server or a worker: private, used by one process at a time, and with its log."""

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from logging.handlers import RotatingFileHandler
from pathlib import Path

from dtf.errors import UsageError
from dtf.log import get_logger
from dtf.pool.tokens import redact
from dtf.store.files import write_whole

#: In a server's directory: the first admin's token, and the address at which this machine reaches it.
ADMIN_TOKEN, ADDRESS = "admin-token", "address"
_LOG_BYTES, _OLD_LOGS = 10 << 20, 5


def default_home(program: str) -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "dtf" / program


def make_home(home: Path, program: str) -> None:
    """dtf deletes what it finds old in there, so it takes no folder that holds anything else."""
    marker = home / f"{program}.lock"
    home.mkdir(parents=True, exist_ok=True)
    if not marker.exists():
        if other := next((it for it in home.iterdir() if it.name != "lost+found" and it.suffix != ".log"), None):
            raise UsageError(f"{home} holds other files, such as {other.name}. Give the {program} a new folder.")
        marker.touch()
    home.chmod(0o700)
    (home / ".gitignore").write_text("*\n")  # So that neither git nor `dtf submit` takes it along.


@contextmanager
def occupy(home: Path, program: str, *loggers: str) -> Iterator[None]:
    """Meanwhile dtf's messages, and those of other `loggers`, also go to a rotated file."""
    with ExitStack() as stack:
        try:
            make_home(home, program)
            fcntl.flock(stack.enter_context((home / f"{program}.lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            file = RotatingFileHandler(home / f"{program}.log", "a", _LOG_BYTES, _OLD_LOGS, "utf-8", errors="replace")
        except BlockingIOError:
            raise UsageError(f"Another {program} is using {home}. Stop it, or give this one its own --data.") from None
        except OSError as error:
            raise UsageError(f"{home} cannot be used: {error.strerror}. Name another folder with --data.") from None
        stack.enter_context(closing(file))
        file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        for logger in map(get_logger, ("dtf", *loggers)):
            logger.addFilter(_hide_tokens)
            logger.addHandler(file)
            stack.callback(logger.removeHandler, file)
        yield


def write_secret(path: Path, data: bytes) -> None:
    def write(temporary: Path) -> None:
        temporary.touch(0o600)
        temporary.write_bytes(data)

    write_whole(path, write)


def _hide_tokens(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact(record.getMessage()), None
    return True
