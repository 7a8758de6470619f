"""One run of `entrypoint.py` in a sandbox, and the choice of a kind of sandbox in which that works."""

import json
import os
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
from dtf.pool.worker.messages import STOP, DescribeRequest, PipSettingsRequest, Request, encode_request
from dtf.pool.worker.mounts import SandboxSpec
from dtf.pool.worker.sandboxes import KINDS, Sandbox

_ANSWER_TIMEOUT_S = 120


class SandboxProcess:
    """A sandbox that is carrying out one request.

    Make and close it in one thread: bubblewrap ends when the thread that started it does.
    """

    def __init__(self, sandbox: Sandbox, spec: SandboxSpec, request: Request, log: IO[bytes]) -> None:
        self._sandbox, self._spec = sandbox, spec
        for part in ("job", "tmp"):
            (spec.folder / part).mkdir(parents=True, exist_ok=True)
        command, env = sandbox.command(spec)
        self._answer = tempfile.TemporaryFile(dir=spec.folder)  # noqa: SIM115
        self.process = subprocess.Popen(
            command, env=env, cwd="/", stdin=subprocess.PIPE, stdout=self._answer, stderr=log, start_new_session=True
        )
        self._root: int | None = None
        self._write(encode_request(request, sandbox.path(spec.folder / "job", JOB_DIRECTORY)))

    def ends_within(self, timeout_s: float) -> bool:
        """Wait up to `timeout_s`, and return whether the sandbox has ended."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout_s)
        return self.process.returncode is not None

    def request_stop(self) -> None:
        """Tell the job to save and exit."""
        self._write(STOP)

    def processes(self) -> list[psutil.Process]:
        """The processes in the sandbox now."""
        self._root = self._root or self._sandbox.root_pid(self._spec, self.process.pid)
        with suppress(psutil.Error):
            if self._root and self.process.returncode is None:
                root = psutil.Process(self._root)
                return [root, *root.children(recursive=True)]
        return []

    def close(self) -> dict[str, Any] | None:
        """Kill the sandbox if it still runs. Returns its answer, which a job can forge, or None."""
        assert self.process.stdin is not None
        with suppress(OSError):
            self.process.stdin.close()
        if self.process.poll() is None:
            self._sandbox.kill(self.process.pid)
        if self.process.wait():
            self._sandbox.remove(self._spec)
        with self._answer, suppress(ValueError, RecursionError):
            if isinstance(answer := json.loads(os.pread(self._answer.fileno(), 1 << 16, 0)), dict):
                return answer
        return None

    def _write(self, line: bytes) -> None:
        assert self.process.stdin is not None
        with suppress(OSError):
            self.process.stdin.write(line)
            self.process.stdin.flush()


def choose_sandbox(kind: str, folder: Path, gpus: Sequence[str], **settings: Any) -> tuple[Sandbox, Build]:
    """Try the isolation `kind`, and return it with the versions in it. `auto` is the first that works, never none."""
    kinds = [kind] if kind != "auto" else ["podman", "docker"] if settings["image"] else [*KINDS][:-1]
    if settings["image"] and kinds[0] not in ("podman", "docker"):
        raise UsageError("--image needs --isolation podman or docker.")
    if gpus:  # Their device files may appear only at CUDA's first use, and a sandbox cannot make them.
        ask(["nvidia-modprobe", "-u", "-c=0"])
    problems = []
    for each in kinds:
        try:
            sandbox = KINDS[each](each, **settings)
            sandbox.prepare()
            request = DescribeRequest(has_gpus=bool(gpus))
            return sandbox, Build(**ask_sandbox(sandbox, SandboxSpec(folder / each, gpus=gpus), request))
        except UsageError as error:
            problems.append(f"{each}: {str(error).rstrip('.')}")
    raise UsageError(
        f"Jobs cannot run here ({'; '.join(problems)}). Install bubblewrap (`apt install bubblewrap`), "
        "podman or docker. With `--isolation none`, jobs can do all that you can."
    )


def ask_sandbox(sandbox: Sandbox, spec: SandboxSpec, request: DescribeRequest | PipSettingsRequest) -> dict[str, Any]:
    """The answer to a request that runs none of a job's code, and so can be trusted."""
    with tempfile.TemporaryFile() as log:
        sandbox_process = SandboxProcess(sandbox, spec, request, log)
        try:
            sandbox_process.ends_within(_ANSWER_TIMEOUT_S)
        finally:
            answer = sandbox_process.close()
        if answer is None:
            log.seek(0)
            raise UsageError(last_line(log.read().decode(errors="replace")) or "it did not start")
    return answer
