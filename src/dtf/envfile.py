"""The `.env` file of the current folder, and what it may set.

Anyone may have written that file, so it cannot choose a program, weaken a sandbox, or redirect the user's credentials.
"""

import io
import os
import re
from pathlib import Path

from dtf.errors import UsageError
from dtf.textfiles import decode

_SERVER, _TOKEN = "DTF_SERVER", "DTF_TOKEN"
#: Without DTF_. A variable belongs here only if no value of it can do any of those things.
_ANY_VALUE = {
    *("SERVER", "TOKEN", "REDIS_PASSWORD", "USER"),
    *("BACKEND", "TIMEOUT", "CHECKPOINT_SECONDS", "ROUND_PATIENCE", "OFFLINE", "MNIST_URL"),
    *("TRACKERS", "PEAK_TFLOPS", "PLOT_MARKER", "PROFILE", "LOG_LEVEL", "LOG_RANKS"),
    *("NNODES", "NODE_RANK", "MPI", "REQUIRE_RDMA", "BIND", "WARM", "MAX_RESTARTS"),
    *("JOIN_TIMEOUT", "SHUTDOWN_TIMEOUT", "HANG_TIMEOUT", "LINK_TIMEOUT", "SPARE_HOSTS", "AT_TIME_LIMIT"),
    *("SITE", "SCHEDULER", "QUEUE", "QOS", "ACCOUNT", "TIME", "GPUS", "CPUS"),
    *("NAME", "DEVICES", "CPU_RANKS", "MEMORY", "GPU_MEMORY", "DISK", "WHEN_IDLE", "IDLE_AFTER"),
    *("PORT", "KEEP_DAYS", "ROOM_QUOTA", "WORKER_TIMEOUT"),
}
_SOME_VALUES = {
    "HOST": ("127.0.0.1", "::1", "localhost"),
    "LAUNCHER": ("local", "srun", "mpiexec", "ssh"),
    "ISOLATION": ("auto", "bubblewrap", "podman", "docker"),
    "NETWORK": ("never", "install"),
}
_MALFORMED = "write one NAME=VALUE on each line, with dtf's names in capitals, quotes closed, and no `set` or `$env:`."


def export_settings() -> None:
    """Add the file's variables to the environment, where they are not set already."""
    for name, value in _read().items():
        # Not these two, or a child process would take the file's server for one that the user has named.
        if name not in (_SERVER, _TOKEN):
            os.environ.setdefault(name, os.fsdecode(value.encode()))  # UTF-8 in any locale.


def server_and_token(server: str | None, token: str | None) -> tuple[str | None, str | None]:
    """The pool's server and token: as given, else from the environment, else from the file.

    A server that the file names gets only the file's own token.
    """
    from_file = _read()
    token = token or os.environ.get(_TOKEN, from_file.get(_TOKEN))
    if server is None:
        server = os.environ.get(_SERVER)
    if server is None:
        server = from_file.get(_SERVER)
        if server and (not token or token != from_file.get(_TOKEN)):
            raise UsageError(
                f"{Path('.env').absolute()} names a server, which gets no token that is not from that file. If you "
                "trust the server, set DTF_TOKEN in that file alone, or name the server with --server or DTF_SERVER."
            )
    return server, token


def _read() -> dict[str, str]:
    """The file's DTF_* variables. No error shows a value, which may be a secret."""
    path = Path(".env")
    if not path.is_file():
        return {}
    from dotenv.parser import parse_stream

    try:
        text = decode(path.read_bytes(), "replace")
    except OSError as error:
        raise UsageError(f"{path.absolute()} cannot be read: {error.strerror}.") from None
    found = {}
    for name, value, (source, first_line), is_malformed in parse_stream(io.StringIO(text, newline=None)):
        if is_malformed:
            problem: str | None = _MALFORMED
        else:
            problem = name and _problem_with(name, value, source)
        if problem:
            line = first_line + source.removesuffix(source.lstrip()).count("\n")  # It begins with the empty lines.
            raise UsageError(f"{path.absolute()}, line {line}: {problem}")
        if name and value and name.startswith("DTF_"):
            found[name] = value
    return found


def _problem_with(name: str, value: str | None, source: str) -> str | None:
    quote = source.partition("=")[2].lstrip()[:1]
    holds_second_variable = quote not in ("'", '"') and re.search(r"\sDTF_\w+=", value or "")
    if holds_second_variable or not re.fullmatch(r"[\w.-]+", name):
        return _MALFORMED
    if not name.upper().startswith("DTF_") or value == "" or name in os.environ:
        return None
    if value is None or not name.isupper():
        return _MALFORMED
    if re.search("[\0\ufffd]", value):
        return f"the value of {name} is not UTF-8 text. Save the file as UTF-8."
    if "${" in value and quote != "'":
        return f"dtf expands no ${{...}} in {name}. Write the value itself, or set {name} in the environment."
    setting = name.removeprefix("DTF_")
    if setting in _ANY_VALUE or value in _SOME_VALUES.get(setting, ()):
        return None
    allowed = f" to anything but {', '.join(_SOME_VALUES[setting])}" if setting in _SOME_VALUES else ""
    return (
        f"a folder's file may not set {name}{allowed}. If the setting is yours, delete the line, "
        "and give it as a flag or in the environment."
    )
