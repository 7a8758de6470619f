"""The virtual environment of a job that has a requirements.txt: from the cache, or else installed in a sandbox."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from dtf.errors import DtfError
from dtf.pool.protocol.workers import Order
from dtf.pool.trees import Tree
from dtf.pool.worker import view
from dtf.pool.worker.cache import remove
from dtf.pool.worker.context import WorkerContext
from dtf.pool.worker.courier import Newsfeed
from dtf.pool.worker.leash import Leash
from dtf.pool.worker.requirements import environment_name, needs_files, read_requirements
from dtf.pool.worker.sandboxed import SandboxProcess

_NAME = "requirements.txt"


class Installer:
    def __init__(self, context: WorkerContext, folder: Path, leash: Leash, announce: Callable[[str], None]) -> None:
        self._context, self._folder, self._leash, self._announce = context, folder, leash, announce
        #: Where it is writing now.
        self.written = [folder]

    def environment(self, order: Order, code: Tree, feed: Newsfeed, stack: ExitStack) -> Path | None:
        """None if the job needs none. It stays in the cache for as long as `stack` lasts."""
        context, job = self._context, self._folder / "job"
        if _NAME not in code.paths:
            return None
        context.cache.place(code, job, skip=set(code.paths) - {_NAME})
        if not (lines := read_requirements(job / _NAME)):
            return None
        python = f"{context.build!r} {context.sandbox.kind} {context.sandbox.image or sys.executable}"
        name = environment_name(lines, order.work.code, f"{context.connection.server} {order.room} {python}")
        stack.enter_context(context.cache.keeping([name]))
        self._announce(f"installing {_NAME}")
        with context.cache.filling(name, self._leash.check) as entry:
            if not (entry / "whole").exists():
                remove(entry)
                if needs_files(lines):
                    context.cache.place(code, job, skip={_NAME})
                self._install(lines, entry / "env", feed)
                (entry / "whole").touch()
            os.utime(entry)
        return entry / "env"

    def _install(self, lines: list[str], environment: Path, feed: Newsfeed) -> None:
        sandbox = self._context.sandbox
        environment.mkdir(parents=True)
        feed.note(f"Installing {_NAME} on {sandbox.hostname}.")
        where = sandbox.path(environment, view.ENVIRONMENT)
        order = {"verb": "install", "environment": where, "requirements": "\n".join(lines)}
        spec = view.SandboxSpec(self._folder, has_network=True, environment=environment, installs=True)
        self.written = [self._folder, environment]
        ending = self._leash.follow(SandboxProcess(sandbox, spec, order, feed.log))
        self.written = [self._folder]
        self._leash.check()
        if ending.how != "finished":
            raise DtfError(ending.text)
