"""The fork server's process: it imports what a rank had imported of torch, and forks copies that run the script."""

import gc
import importlib
import os
import re
import runpy
import socket
import sys
import threading
import time
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any, TypedDict

from dtf.rpc.channel import Startup, send_to_supervisor_and_wait
from dtf.rpc.connection import Connection

#: Variables that are read on import. A script that sets one itself would come too late in a fork.
_READ_ON_IMPORT = re.compile(r"TORCH(?!ELASTIC_)|(PYTORCH|OMP|GOMP|KMP|MKL|OPENBLAS|ATEN|DNNL|ONEDNN|NPY|DTF_LOG)_")
_GPU_FILES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/dxg")


class ServerSetup(TypedDict):
    """The supervisor's second message, once the ranks have resumed. The first is the ranks' command."""

    settings: dict[str, Any]
    modules: list[str]


class ForkRequest(TypedDict):
    """The supervisor asks for a rank with this environment, bound to these cores. The answer is its pid."""

    env: dict[str, str]
    cores: list[int]


def report_startup(rank: int) -> None:
    """In a rank: tell the supervisor what a fork server would have to import and set."""
    modules = [
        name for name in sys.modules if name.startswith(("torch.", "dtf.")) and not name.startswith("dtf.examples")
    ]
    send_to_supervisor_and_wait(
        Startup(kind="startup", rank=rank, pid=os.getpid(), argv=sys.orig_argv, settings=_settings(), modules=modules)
    )


def _settings() -> dict[str, Any]:
    variables = {name: value for name, value in os.environ.items() if _READ_ON_IMPORT.match(name)}
    return {**variables, **{f"the place of {name}": sys.modules[name].__file__ for name in ("torch", "dtf")}}


def serve() -> None:
    """Import, then fork a rank for each request. Only the forked ranks get past the loop, and run the script."""
    connection = Connection(socket.socket(fileno=int(sys.argv[1])))
    try:
        command: list[str] = connection.receive()[0]
        before = dict(os.environ)
        if not getattr(sys.flags, "safe_path", False):
            sys.path[0] = str(Path.cwd() if command[1] == "-m" else Path(command[1]).resolve().parent)
        _import(["torch"])
        setup: ServerSetup = connection.receive()[0]
        _import(setup["modules"])
        connection.send(_why_unusable(setup["settings"]))
        set_by_imports = {name: value for name, value in os.environ.items() if before.get(name) != value}
        while not (request := _fork(connection)):
            pass
    except OSError:  # The supervisor has gone.
        os._exit(0)
    os.environ.clear()
    os.environ.update({**request["env"], **set_by_imports})
    if request["cores"]:
        os.sched_setaffinity(0, request["cores"])
    sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    _run(command)


def _import(modules: list[str]) -> None:
    gc.disable()
    for name in modules:
        with suppress(Exception):  # Some exist only once another has made them.
            importlib.import_module(name)
    gc.freeze()  # So that no collection in a fork copies all these pages.
    gc.enable()


def _why_unusable(settings: dict[str, Any]) -> str | None:
    own = _settings()
    if differing := [name for name in {*own, *settings} if own.get(name) != settings.get(name)]:
        return f"the script changes {min(differing)}"
    if threading.active_count() > 1:
        return "an import starts a thread"
    opened = (os.path.realpath(path) for path in Path("/proc/self/fd").iterdir())
    return "an import touches the GPU" if any(path.startswith(_GPU_FILES) for path in opened) else None


def _fork(connection: Connection) -> ForkRequest | None:
    """Serve one request. Returns the request in the new rank, and None in the server."""
    descriptors = socket.recv_fds(connection.socket, 1, 3)[1]
    request: ForkRequest = connection.receive()[0]
    reader, writer = os.pipe()
    if middle := os.fork():  # It ends at once, and so leaves the rank to the supervisor.
        os.waitpid(middle, 0)
        for descriptor in (*descriptors, writer):
            os.close(descriptor)
        with os.fdopen(reader) as pipe:
            connection.send(int(pipe.read()))
        return None
    middle = os.getpid()
    if os.fork():
        os._exit(0)
    while os.getppid() == middle:
        time.sleep(0.0005)
    os.setsid()
    for number, descriptor in zip((1, 2, 0), descriptors, strict=False):
        os.dup2(descriptor, number)
    os.write(writer, str(os.getpid()).encode())
    for descriptor in (*descriptors, reader, writer):
        os.close(descriptor)
    connection.socket.close()
    sys.stdin = open(0, encoding=sys.stdin.encoding, errors=sys.stdin.errors, closefd=False)  # noqa: SIM115
    vars(sys)["__stdin__"] = sys.stdin
    return request


def _run(command: list[str]) -> None:
    """Run the script or module as the interpreter would have."""
    sys.orig_argv = command
    try:
        if command[1] == "-m":
            sys.argv = ["-m", *command[3:]]
            vars(runpy)["_run_module_as_main"](command[2])
        else:
            sys.argv, path, names = command[1:], os.path.join(Path.cwd(), command[1]), vars(sys.modules["__main__"])  # noqa: PTH118
            names.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
            exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), names)
    except (Exception, KeyboardInterrupt) as error:
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)
