"""`dtf worker`: it reports what it has, and makes what it runs match the server's orders."""

import os
import re
import secrets
import signal
import sys
import threading
import time
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dtf.cluster.cores import count_cores
from dtf.errors import DtfError, UsageError
from dtf.log import get_logger
from dtf.pool.connection import Connection, connect
from dtf.pool.home import occupy
from dtf.pool.protocol.base import LONGEST_WAIT_S, WORKER_HEADER
from dtf.pool.protocol.workers import Ending, Link, Orders, Report, Welcome
from dtf.pool.worker import link
from dtf.pool.worker.cache import Cache, remove
from dtf.pool.worker.context import WorkerContext
from dtf.pool.worker.devices import Cpus, Gpus
from dtf.pool.worker.limits import Limits
from dtf.pool.worker.neighbours import Neighbours
from dtf.pool.worker.sandboxed import choose_sandbox
from dtf.pool.worker.task import Task

_LOOK_EVERY_S = 1.0
_MEASURE_EVERY_S = 3600.0
#: How long a worker that is leaving waits for a server that is away.
_LEAVING_PATIENCE_S = 30.0
_TAKEN_BACK = Ending(how="left", text="the lender took it back")

log = get_logger()


@dataclass(frozen=True)
class Terms:
    """The lender's."""

    name: str
    lent: Cpus | Gpus
    memory_bytes: int | None
    disk_bytes: int | None
    isolation: str
    image: str | None
    variables: dict[str, str]
    #: When jobs have one: never, install or always.
    network: str
    listen: str | None
    until_stdin_closes: bool


def lend(server: str | None, token: str | None, home: Path, terms: Terms) -> None:
    if sys.platform != "linux":
        raise UsageError("A worker needs Linux. On Windows, run it in WSL2.")
    # A new identity at each start, so that no task of an earlier life can be taken for ours.
    connection = connect(server, token, {WORKER_HEADER: secrets.token_hex(16)})
    with occupy(home, "worker"):
        _Worker(connection, home.resolve(), terms).run()


class _Worker:
    def __init__(self, connection: Connection, home: Path, terms: Terms) -> None:
        self._terms, self._cache = terms, Cache(home, terms.disk_bytes)
        self._has_news = threading.Event()
        self._neighbours = Neighbours(terms.listen, self._has_news.set) if terms.listen else None
        letters = "".join(it for it in unicodedata.normalize("NFKD", terms.name) if not unicodedata.combining(it))
        hostname = re.sub(r"[^A-Za-z0-9-]+", "-", letters).strip("-")[:63] or "worker"
        settings = {"hostname": hostname, "memory_bytes": terms.memory_bytes, "variables": terms.variables}
        self._limits = Limits(terms.lent, self._cache, terms.memory_bytes)
        self._limits.look([])
        gpus, trial = [it.id for it in terms.lent.devices if terms.lent.kind == "gpu"], self._cache.tasks / "trial"
        sandbox, build = choose_sandbox(terms.isolation, trial, gpus, **settings, image=terms.image)
        remove(trial)
        if build.torch is None or (gpus and build.torch.endswith("+cpu")):
            log.warning("Jobs find no torch for these devices here, unless they bring one: pip install torch")
        self._tasks: dict[str, Task] = {}
        #: The signals that have come, and what has ended the worker if none did.
        self._signals = 0
        self._error: DtfError | None = None
        self._is_over, self._news_s = False, 1.0
        self._link: Link | None = None
        self._connection = connection.until(lambda _: self._is_over)
        self._context = WorkerContext(
            connection,
            self._cache,
            sandbox,
            build,
            has_gpus=terms.lent.kind == "gpu",
            allowed_bytes=terms.lent.allowed_bytes,
            threads=max(1, count_cores() // max(1, len(terms.lent.devices))),
            has_network=terms.network == "always",
            address=str(self._neighbours.address.host) if self._neighbours else None,
            tell=self._has_news.set,
            look=lambda: self._limits.look(self._running()),
            news_s=lambda: self._news_s,
            gives_up=lambda waited_s: self._signals > 0 and waited_s > _LEAVING_PATIENCE_S,
        )

    def run(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # For nohup.
                signal.signal(number, self._take_signal)
        self._start(self._keep_reporting)
        self._start(self._keep_looking)
        if self._terms.until_stdin_closes:
            self._start(self._watch_stdin)
        has_said = False
        while not self._error and self._signals < 2 and (not self._signals or self._running()):
            if self._signals and not has_said:
                has_said = True
                log.info("The jobs save, and go on elsewhere. Interrupt again to leave at once.")
                self._has_news.set()
            for task in self._running() if self._signals else ():
                task.stop(_TAKEN_BACK)
            time.sleep(0.05)
        self._leave()

    def _leave(self) -> None:
        self._is_over = True
        for task in self._running():
            task.stop(_TAKEN_BACK)
            task.discard()
        for task in self._running():
            task.thread.join(5)
        if self._error:
            raise self._error
        with suppress(DtfError):
            self._connection.send("PUT", "/worker", self._report())
            self._connection.send("DELETE", "/worker")
        log.info("%s is yours again.", self._terms.name)

    def _take_signal(self, *_: object) -> None:
        self._signals += 1

    def _running(self) -> list[Task]:
        return [task for task in list(self._tasks.values()) if task.thread.is_alive()]

    def _start(self, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except DtfError as error:
                self._error = error
            except Exception as error:
                log.exception("The worker has failed.")
                self._error = DtfError(repr(error))

        threading.Thread(target=guarded, daemon=True).start()

    def _watch_stdin(self) -> None:
        while os.read(0, 4096):
            pass
        self._signals = 2

    def _keep_looking(self) -> None:
        while not self._is_over:
            before = [device.withheld for device in self._terms.lent.devices]
            self._limits.enforce(self._running())
            if before != [device.withheld for device in self._terms.lent.devices]:
                self._has_news.set()
            time.sleep(_LOOK_EVERY_S)

    def _report(self) -> Report:
        terms, neighbours = self._terms, self._neighbours
        tasks = [task.report() for task in list(self._tasks.values())]  # Before the devices, which are then no older.
        return Report(
            name=terms.name,
            kind=terms.lent.kind,
            build=self._context.build,
            isolation=self._context.sandbox.kind,
            devices=terms.lent.devices,
            disk=self._cache.limit_bytes,
            installs=terms.network != "never",
            leaving=self._signals > 0,
            link=self._link,
            address=neighbours.address if neighbours else None,
            reaches=neighbours.reached if neighbours else [],
            tasks=tasks,
        )

    def _keep_reporting(self) -> None:
        welcome = None
        while not self._is_over:
            self._has_news.clear()
            before, welcome = welcome, self._connection.ask(Welcome, "PUT", "/worker", self._report())
            self._news_s = welcome.news_s
            if before is None:
                self._announce(welcome.room)
                self._start(self._keep_obeying)
                self._start(self._keep_measuring)
            self._has_news.wait(welcome.beat_s)

    def _keep_measuring(self) -> None:
        while not self._is_over:
            if self._link is None or not self._running():
                with suppress(DtfError):  # Not tried again at once, as an outage would count as a slow link.
                    self._link = link.measure(self._connection.until(lambda _: True))
                    self._has_news.set()
            time.sleep(_MEASURE_EVERY_S if self._link else 60)

    def _announce(self, room: str) -> None:
        terms, context = self._terms, self._context
        lent = (
            ", ".join(it.model for it in terms.lent.devices)
            if context.has_gpus
            else f"{len(terms.lent.devices)} CPU rank(s)"
        )
        guard = f"under {context.sandbox.kind}, with {'a' if context.has_network else 'no'} network"
        guard += " once their requirements are installed" * (terms.network == "install")
        guard = "WITH NO ISOLATION" if context.sandbox.kind == "none" else guard
        log.info("%s lends %s to the room %s. Jobs run %s. Ctrl-C takes it back.", terms.name, lent, room, guard)

    def _keep_obeying(self) -> None:
        seen = ""
        while not self._is_over:
            orders = self._connection.ask(Orders, "GET", "/worker/orders", seen=seen, wait=LONGEST_WAIT_S)
            seen, wanted = orders.version, {order.id: order for order in orders.tasks}
            if self._neighbours:
                self._neighbours.learn(orders.neighbours)
            for task_id in self._tasks.keys() - wanted.keys():
                self._tasks[task_id].discard()
                if not self._tasks[task_id].thread.is_alive():
                    del self._tasks[task_id]
            for order in wanted.values():
                if order.id not in self._tasks and not self._signals:
                    self._tasks[order.id] = Task(order, self._context)
                if task := self._tasks.get(order.id):
                    task.order = order
                    if order.stop:
                        task.stop(Ending(how="broken", text="it was told to stop"))
