"""The data directory of a server or a worker: private, used by one process at a time, and with its log."""

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from logging.handlers import RotatingFileHandler
from pathlib import Path

from dtf.errors import UsageError
from dtf.files import write_whole
from dtf.log import get_logger
from dtf.pool.tokens import redact

#: In a server's directory: the first admin's token, and the address at which this machine reaches the server.
ADMIN_TOKEN, ADDRESS = "admin-token", "address"
_LOG_BYTES, _OLD_LOGS = 10 << 20, 5


def default_data_dir(program: str) -> Path:
    """The data directory of `program`, which is "server" or "worker", when --data is not given."""
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "dtf" / program


def make_data_dir(data_dir: Path, program: str) -> None:
    """Make a private data directory. dtf deletes old files in there, so a folder that holds other files is refused."""
    marker = data_dir / f"{program}.lock"
    data_dir.mkdir(parents=True, exist_ok=True)
    if not marker.exists():
        for path in data_dir.iterdir():
            if path.name != "lost+found" and path.suffix != ".log":
                raise UsageError(f"{data_dir} holds other files, such as {path.name}. Give the {program} a new folder.")
        marker.touch()
    data_dir.chmod(0o700)
    (data_dir / ".gitignore").write_text("*\n")  # So that neither git nor `dtf submit` takes it along.


@contextmanager
def lock_data_dir(data_dir: Path, program: str, *loggers: str) -> Iterator[None]:
    """Hold the directory's lock. Meanwhile dtf's messages, and those of `loggers`, also go to a rotated file in it."""
    log_path = data_dir / f"{program}.log"
    with ExitStack() as stack:
        try:
            make_data_dir(data_dir, program)
            fcntl.flock(stack.enter_context((data_dir / f"{program}.lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            file = RotatingFileHandler(log_path, "a", _LOG_BYTES, _OLD_LOGS, "utf-8", errors="replace")
        except BlockingIOError:
            raise UsageError(
                f"Another {program} is using {data_dir}. Stop it, or give this one its own --data."
            ) from None
        except OSError as error:
            raise UsageError(f"{data_dir} cannot be used: {error.strerror}. Name another folder with --data.") from None
        stack.enter_context(closing(file))
        file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        for logger in map(get_logger, ("dtf", *loggers)):
            logger.addFilter(_hide_tokens)
            logger.addHandler(file)
            stack.callback(logger.removeHandler, file)
        yield


def write_secret(path: Path, data: bytes) -> None:
    """Atomically write a file that only its owner can read."""

    def write(temporary: Path) -> None:
        temporary.touch(0o600)
        temporary.write_bytes(data)

    write_whole(path, write)


def _hide_tokens(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact(record.getMessage()), None
    return True
