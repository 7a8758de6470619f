"""dtf's commands, as a user runs them."""

import os
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

DTF = [sys.executable, "-m", "dtf"]


def dtf(*words, timeout=180, **options):
    command = [*DTF, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


@contextmanager
def started(*words, prefix=(), **options):
    """A command in the background, which is killed if the test leaves it running."""
    command = [*prefix, *DTF, *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def script(text, name="script.py"):
    Path(name).write_text(textwrap.dedent(text))
    return name


def program(name, text):
    """An executable in ./bin, which `with_programs()` puts on the PATH."""
    path = Path("bin", name).absolute()
    path.parent.mkdir(exist_ok=True)
    text = textwrap.dedent(text).lstrip()
    path.write_text(text if text.startswith("#!") else f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def with_programs(**variables):
    return {**os.environ, "PATH": f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}", **variables}


def wait_until(condition, timeout_s=90, pause_s=0.02):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause_s)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def free_port():
    """Below the range from which the system hands out ports, so that nothing takes it meanwhile."""
    for port in range(20000 + time.monotonic_ns() % 9000, 32000):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
                return port
            except OSError:
                continue
    raise RuntimeError("no free port")
