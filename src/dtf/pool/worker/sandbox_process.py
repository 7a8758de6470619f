"""One run of `inside.py` in a sandbox, and the choice of a sandbox in which that works."""

import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import psutil

from dtf.cluster.programs import ask, last_line
from dtf.errors import UsageError
from dtf.pool.protocol.base import JOB_DIRECTORY
from dtf.pool.protocol.workers import Build
from dtf.pool.worker.sandboxes import KINDS, Sandbox
from dtf.pool.worker.view import SandboxSpec

_TRIAL_S = 120


class SandboxProcess:
    """Make and close it in one thread: bubblewrap ends when the thread that started it does."""

    def __init__(self, sandbox: Sandbox, spec: SandboxSpec, order: dict[str, Any], log: IO[bytes]) -> None:
        self._sandbox, self._spec = sandbox, spec
        for part in ("job", "tmp"):
            (spec.folder / part).mkdir(parents=True, exist_ok=True)
        command, env = sandbox.command(spec)
        self._answer = tempfile.TemporaryFile(dir=spec.folder)  # noqa: SIM115
        self.process = subprocess.Popen(
            command, env=env, cwd="/", stdin=subprocess.PIPE, stdout=self._answer, stderr=log, start_new_session=True
        )
        self._root: int | None = None
        self._tell({**order, "directory": sandbox.path(spec.folder / "job", JOB_DIRECTORY)})

    def ends_within(self, timeout_s: float) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout_s)
        return self.process.returncode is not None

    def ask_to_leave(self) -> None:
        self._tell("leave")

    def processes(self) -> list[psutil.Process]:
        self._root = self._root or self._sandbox.root_pid(self._spec, self.process.pid)
        with suppress(psutil.Error):
            if self._root and self.process.returncode is None:
                root = psutil.Process(self._root)
                return [root, *root.children(recursive=True)]
        return []

    def close(self) -> dict[str, Any] | None:
        """Ends it. Returns its answer, which a job can forge."""
        assert self.process.stdin is not None
        with suppress(OSError):
            self.process.stdin.close()
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        if self.process.wait():
            self._sandbox.remove(self._spec)
        with self._answer, suppress(ValueError, RecursionError):
            if isinstance(answer := json.loads(os.pread(self._answer.fileno(), 1 << 16, 0)), dict):
                return answer
        return None

    def _tell(self, message: object) -> None:
        assert self.process.stdin is not None
        with suppress(OSError):
            self.process.stdin.write(json.dumps(message).encode() + b"\n")
            self.process.stdin.flush()


def choose_sandbox(kind: str, folder: Path, gpus: Sequence[str], **settings: Any) -> tuple[Sandbox, Build]:
    """`auto` is the first real one in which Python runs."""
    kinds = [kind] if kind != "auto" else ["podman", "docker"] if settings["image"] else [*KINDS][:-1]
    if settings["image"] and kinds[0] not in ("podman", "docker"):
        raise UsageError("--image needs --isolation podman or docker.")
    if gpus:  # Their device files may appear only at CUDA's first use, and a sandbox cannot make them.
        ask(["nvidia-modprobe", "-u", "-c=0"])
    problems = []
    for each in kinds:
        try:
            sandbox = KINDS[each](each, **settings)
            return sandbox, _try(sandbox, SandboxSpec(folder / each, gpus=gpus))
        except UsageError as error:
            problems.append(f"{each}: {str(error).rstrip('.')}")
    raise UsageError(
        f"Jobs cannot run here ({'; '.join(problems)}). Install bubblewrap (`apt install bubblewrap`), "
        "podman or docker. With `--isolation none`, jobs can do all that you can."
    )


def _try(sandbox: Sandbox, spec: SandboxSpec) -> Build:
    sandbox.prepare()
    with tempfile.TemporaryFile() as log:
        sandboxed = SandboxProcess(sandbox, spec, {"verb": "describe", "has_gpus": bool(spec.gpus)}, log)
        try:
            sandboxed.ends_within(_TRIAL_S)
        finally:
            answer = sandboxed.close()
        if answer is None:
            log.seek(0)
            raise UsageError(last_line(log.read().decode(errors="replace")) or "it did not start")
    return Build(**answer)
