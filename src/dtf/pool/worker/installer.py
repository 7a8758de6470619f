"""The virtual environment of a job that has a requirements.txt: from the cache, or else installed in a sandbox."""

import os
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from dtf.errors import DtfError
from dtf.pool.protocol.workers import Order
from dtf.pool.trees import Tree, hash_of
from dtf.pool.worker import mounts
from dtf.pool.worker.cache import remove
from dtf.pool.worker.cancellation import CancellationToken
from dtf.pool.worker.context import WorkerContext
from dtf.pool.worker.log_shipper import LogShipper
from dtf.pool.worker.messages import InstallRequest, PipSettingsRequest
from dtf.pool.worker.proxy import InstallProxy
from dtf.pool.worker.sandbox_process import SandboxProcess, ask_sandbox
from dtf.textfiles import decode

_NAME = "requirements.txt"
#: In the sandbox's /tmp.
_PROXY = ".dtf-proxy"
_OWN = re.compile(r"(?i)dtf\s*($|[\[@<>=!~;#])|.*#egg=dtf\b")
#: A line whose meaning depends on other files of the job.
_LOCAL = re.compile(
    r"(-r|-c|-f|--requirement|--constraint|--find-links)(?!.*https?://)|[./]|[\w.-]+/|.*file:"
    r"|(?!.*https?://).*\.(whl|zip|tgz|tar(\.\w+)?)\b"
)


class Installer:
    """Provides the virtual environment for one task."""

    def __init__(
        self, context: WorkerContext, folder: Path, cancellation: CancellationToken, announce: Callable[[str], None]
    ) -> None:
        self._context, self._folder, self._cancellation, self._announce = context, folder, cancellation, announce
        #: The folders that it is writing now, which count towards the job's disk.
        self.written = [folder]

    def environment(self, order: Order, code: Tree, shipper: LogShipper, stack: ExitStack) -> Path | None:
        """The job's environment, or None if it needs none. It stays in the cache for as long as `stack` lasts."""
        context, job = self._context, self._folder / "job"
        if _NAME not in code.paths:
            return None
        context.cache.place(code, job, skip=set(code.paths) - {_NAME})
        if not (lines := read_requirements(job / _NAME)):
            return None
        python = f"{context.build!r} {context.sandbox.kind} {context.sandbox.image or sys.executable}"
        name = environment_name(lines, order.work.code, f"{context.connection.server} {order.room} {python}")
        stack.enter_context(context.cache.pinning([name]))
        self._announce(f"installing {_NAME}")
        with context.cache.filling(name, self._cancellation.check) as entry:
            if not (entry / "whole").exists():
                remove(entry)
                if needs_files(lines):
                    context.cache.place(code, job, skip={_NAME})
                self._install(lines, entry / "env", shipper)
                (entry / "whole").touch()
            os.utime(entry)
        return entry / "env"

    def _install(self, lines: list[str], environment: Path, shipper: LogShipper) -> None:
        sandbox = self._context.sandbox
        environment.mkdir(parents=True)
        shipper.note(f"Installing {_NAME} on {sandbox.hostname}.")
        where = sandbox.path(environment, mounts.ENVIRONMENT)
        proxy = None
        spec = mounts.SandboxSpec(self._folder, self._context.has_network, environment=environment, installs=True)
        self.written = [self._folder, environment]
        with ExitStack() as stack:
            if not spec.has_network:
                settings = ask_sandbox(sandbox, mounts.SandboxSpec(self._folder / "settings"), PipSettingsRequest())
                (path := self._folder / "tmp" / _PROXY).parent.mkdir(exist_ok=True)
                stack.enter_context(InstallProxy(settings, shipper.note).listening(path))
                proxy = sandbox.path(path, f"/tmp/{_PROXY}")
            request = InstallRequest(where, "\n".join(lines), proxy)
            ending = self._cancellation.follow(SandboxProcess(sandbox, spec, request, shipper.log))
        self.written = [self._folder]
        self._cancellation.check()
        if ending.how != "finished":
            raise DtfError(ending.text)


def read_requirements(path: Path) -> list[str]:
    """The lines to give pip. dtf is left out, as the job uses the worker's.

    An editable project is installed as a copy, since its folder does not last.
    """
    text = re.sub(r"\\\r?\n", " ", decode(path.read_bytes(), "replace"))
    lines = (re.sub(r"(^|\s)#.*|^\s*(-e|--editable)[\s=]*", "", line).strip() for line in text.splitlines())
    return [line for line in lines if line and not _OWN.match(line)]


def needs_files(lines: list[str]) -> bool:
    """Whether any requirement refers to another of the job's files."""
    return any(map(_LOCAL.match, lines))


def environment_name(lines: list[str], code_tree: str, base: str) -> str:
    """The cache key of an environment. `base` describes the Python that it is built on."""
    local = [code_tree] if needs_files(lines) else []
    return "env-" + hash_of("\n".join([base, *local, *lines]).encode())[:24]
