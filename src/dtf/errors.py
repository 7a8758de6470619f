"""dtf's exceptions. A message says what is wrong, where, and what to do next."""

import errno
from numbers import Integral

POOL_PACKAGES = ("alembic", "anyio", "cryptography", "fastapi", "httpx", "plotly", "pydantic", "sqlalchemy", "uvicorn")
POOL_ADVICE = "install dtf with its extra, as by pip install '.[pool]' in its checkout."


class DtfError(RuntimeError):
    """Every error that dtf raises on purpose."""


class UsageError(DtfError, ValueError):
    """A wrong argument or a wrong call."""


class DiskFull(DtfError):
    """A disk or a quota is full. A restart would not help."""


class Diverged(DtfError):
    """Training has produced NaN or infinities. A restart would produce them again."""


def kind_of_write_error(error: BaseException) -> type[DtfError]:
    """The exception class with which to report a failed write."""
    return DiskFull if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT) else DtfError


def require_int(name: str, value: object, minimum: int = 1) -> int:
    """Returns the argument `name` as an int, or raises UsageError if it is not one of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise UsageError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)
