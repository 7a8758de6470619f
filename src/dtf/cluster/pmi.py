"""Just enough of PMI-1, which MPICH's and Intel's launchers speak on an open socket, to broadcast one value."""

import atexit
import base64
import json
import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from dtf.cluster.placement import whole_number
from dtf.errors import DtfError


def find_socket(env: Mapping[str, str]) -> int | None:
    """PMI_FD, unless a wrapper between the launcher and this process has closed it."""
    descriptor = whole_number(env, "PMI_FD")
    with suppress(OSError):
        if descriptor is not None and stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            return descriptor
    return None


def broadcast(descriptor: int, value: Any) -> Any:
    """Sends one process's value to all. Each calls this once: one with JSON of under 750 bytes, the rest with None."""
    pid, socket_id = os.getpid(), os.fstat(descriptor).st_ino
    _call(descriptor, "init", pmi_version=1, pmi_subversion=1)

    def finalize() -> None:
        # Only at the end, since it closes the socket, which MPI_Init may yet need and MPI_Finalize close.
        with suppress(OSError, DtfError):
            if os.getpid() == pid and os.fstat(descriptor).st_ino == socket_id:
                _call(descriptor, "finalize")

    atexit.register(finalize)
    space = _call(descriptor, "get_my_kvsname")["kvsname"]
    if value is not None:
        text = base64.urlsafe_b64encode(json.dumps(value).encode()).decode().rstrip("=")
        _call(descriptor, "put", kvsname=space, key="dtf", value=text)
    _call(descriptor, "barrier_in")
    return json.loads(base64.urlsafe_b64decode(_call(descriptor, "get", kvsname=space, key="dtf")["value"] + "=="))


def _call(descriptor: int, command: str, **fields: object) -> dict[str, str]:
    words = [f"{name}={value}" for name, value in {"cmd": command, **fields}.items()]
    os.write(descriptor, " ".join(words).encode() + b"\n")
    line = b""
    while not line.endswith(b"\n") and (chunk := os.read(descriptor, 4096)):
        line += chunk
    answer = dict(word.partition("=")[::2] for word in line.decode().split())
    if not answer or answer.get("rc", "0") != "0":
        raise DtfError(f"mpiexec refused PMI's {command} ({line!r}). Use `dtf launch --launcher mpiexec`.")
    return answer
