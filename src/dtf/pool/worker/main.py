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
from itertools import filterfalse
from pathlib import Path

from dtf.cluster.cores import count_cores
from dtf.errors import DtfError, UsageError
from dtf.log import get_logger
from dtf.pool.connection import Connection, connect
from dtf.pool.data_dir import lock_data_dir, write_secret
from dtf.pool.protocol.base import LONGEST_WAIT_S, WORKER_HEADER
from dtf.pool.protocol.workers import Ending, Link, Orders, Report, Welcome
from dtf.pool.worker.cache import Cache, remove
from dtf.pool.worker.context import WorkerContext
from dtf.pool.worker.devices import Cpus, Gpus
from dtf.pool.worker.limits import Limits
from dtf.pool.worker.probes import PeerProber, measure_link
from dtf.pool.worker.sandbox_process import choose_sandbox
from dtf.pool.worker.task import Task

_ENFORCE_EVERY_S = 1.0
_MEASURE_EVERY_S = 3600.0
#: How long a worker that is leaving waits for a server that is away.
_LEAVING_PATIENCE_S = 30.0
_TAKEN_BACK = Ending(how="left", text="the lender took it back")

log = get_logger()


@dataclass(frozen=True)
class WorkerConfig:
    """What the lender offers, and on what conditions: the flags of `dtf worker`."""

    name: str
    lent: Cpus | Gpus
    memory_bytes: int | None
    disk_bytes: int | None
    isolation: str
    image: str | None
    variables: dict[str, str]
    #: When jobs have a network: never, install or always.
    network: str
    listen: str | None
    until_stdin_closes: bool


def lend(server: str | None, token: str | None, data_dir: Path, config: WorkerConfig) -> None:
    """Run a worker until it is interrupted."""
    if sys.platform != "linux":
        raise UsageError("A worker needs Linux. On Windows, run it in WSL2.")
    # A new identity at each start, so that the server takes no task of an earlier process for ours.
    key = secrets.token_hex(16)
    connection = connect(server, token, {WORKER_HEADER: key})
    with lock_data_dir(data_dir, "worker"):
        _Worker(connection, key, data_dir.resolve(), config).run()


def _read_key(path: Path) -> str | None:
    with suppress(OSError):
        if re.fullmatch(r"[0-9a-f]{32}", key := path.read_text("ascii", "replace")):
            return key
    return None


class _Worker:
    """The worker's threads: one reports, one follows the orders, one enforces the limits and one measures the link."""

    def __init__(self, connection: Connection, key: str, data_dir: Path, config: WorkerConfig) -> None:
        # The lock proves that this directory's last worker has ended. A copy's proves nothing, hence the inode.
        self._key, self._key_path = key, data_dir / f"key-{data_dir.stat().st_ino}"
        self._last_key = _read_key(self._key_path)
        self._config, self._cache = config, Cache(data_dir, config.disk_bytes)
        self._report_due = threading.Event()
        self._prober = PeerProber(config.listen, self._report_due.set) if config.listen else None
        letters = "".join(filterfalse(unicodedata.combining, unicodedata.normalize("NFKD", config.name)))
        hostname = re.sub(r"[^A-Za-z0-9-]+", "-", letters).strip("-")[:63] or "worker"
        settings = {"hostname": hostname, "memory_bytes": config.memory_bytes, "variables": config.variables}
        self._limits = Limits(config.lent, self._cache, config.memory_bytes)
        self._limits.refresh([])
        gpus = [device.id for device in config.lent.devices if config.lent.kind == "gpu"]
        probe_folder = self._cache.tasks / "trial"
        sandbox, build = choose_sandbox(config.isolation, probe_folder, gpus, **settings, image=config.image)
        remove(probe_folder)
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
            config.lent,
            threads=max(1, count_cores() // max(1, len(config.lent.devices))),
            has_network=config.network == "always",
            address=str(self._prober.address.host) if self._prober else None,
            report_soon=self._report_due.set,
            refresh_devices=lambda: self._limits.refresh(self._running()),
            news_s=lambda: self._news_s,
            gives_up=lambda waited_s: self._signals > 0 and waited_s > _LEAVING_PATIENCE_S,
        )

    def run(self) -> None:
        """Start the threads, and wait for a signal or an error. After one signal the jobs save; a second ends them."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # For nohup.
                signal.signal(number, self._count_signal)
        self._start(self._keep_reporting)
        self._start(self._keep_enforcing_limits)
        if self._config.until_stdin_closes:
            self._start(self._watch_stdin)
        has_logged = False
        while not self._error and self._signals < 2 and (not self._signals or self._running()):
            if self._signals and not has_logged:
                has_logged = True
                log.info("The jobs save, and go on elsewhere. Interrupt again to leave at once.")
                self._report_due.set()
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
        log.info("%s is yours again.", self._config.name)

    def _count_signal(self, *_: object) -> None:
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

    def _keep_enforcing_limits(self) -> None:
        while not self._is_over:
            before = [device.withheld for device in self._config.lent.devices]
            with suppress(OSError):  # As when no process can be started for a moment. The next check tries again.
                self._limits.enforce(self._running())
            if before != [device.withheld for device in self._config.lent.devices]:
                self._report_due.set()
            time.sleep(_ENFORCE_EVERY_S)

    def _report(self) -> Report:
        config, prober = self._config, self._prober
        tasks = [task.report() for task in list(self._tasks.values())]  # Before the devices, which are then no older.
        return Report(
            name=config.name,
            replaces=self._last_key,
            kind=config.lent.kind,
            build=self._context.build,
            isolation=self._context.sandbox.kind,
            devices=config.lent.devices,
            disk=self._cache.limit_bytes,
            installs=config.network != "never",
            leaving=self._signals > 0,
            link=self._link,
            address=prober.address if prober else None,
            reaches=prober.reached if prober else [],
            tasks=tasks,
        )

    def _keep_reporting(self) -> None:
        welcome = None
        while not self._is_over:
            self._report_due.clear()
            before, welcome = welcome, self._connection.ask(Welcome, "PUT", "/worker", self._report())
            self._news_s = welcome.news_s
            if before is None:
                with suppress(OSError):  # Only now, or a start that fails would lose the key that the server knows.
                    write_secret(self._key_path, self._key.encode())
                self._announce(welcome.room)
                self._start(self._keep_following_orders)
                self._start(self._keep_measuring)
            self._report_due.wait(welcome.beat_s)

    def _keep_measuring(self) -> None:
        while not self._is_over:
            if self._link is None or not self._running():
                with suppress(DtfError):  # Not tried again at once, as an outage would count as a slow link.
                    self._link = measure_link(self._connection.until(lambda _: True))
                    self._report_due.set()
            time.sleep(_MEASURE_EVERY_S if self._link else 60)

    def _announce(self, room: str) -> None:
        config, context = self._config, self._context
        lent = f"{len(config.lent.devices)} CPU rank(s)"
        if config.lent.kind == "gpu":
            lent = ", ".join(device.model for device in config.lent.devices)
        isolation = f"under {context.sandbox.kind}, with {'a' if context.has_network else 'no'} network"
        if config.network == "install":
            isolation += " once their requirements are installed"
        if context.sandbox.kind == "none":
            isolation = "WITH NO ISOLATION"
        log.info("%s lends %s to the room %s. Jobs run %s. Ctrl-C takes it back.", config.name, lent, room, isolation)

    def _keep_following_orders(self) -> None:
        seen = ""
        while not self._is_over:
            orders = self._connection.ask(Orders, "GET", "/worker/orders", seen=seen, wait=LONGEST_WAIT_S)
            seen, wanted = orders.version, {order.id: order for order in orders.tasks}
            if self._prober:
                self._prober.set_peers(orders.neighbours)
            for task_id in self._tasks.keys() - wanted.keys():
                self._tasks[task_id].discard()
                if not self._tasks[task_id].thread.is_alive():
                    del self._tasks[task_id]
            for order in wanted.values():
                if order.id not in self._tasks and not self._signals:
                    self._tasks[order.id] = Task(order, self._context)
                    self._tasks[order.id].thread.start()  # Only now, or the report of a quick end would leave it out.
                if task := self._tasks.get(order.id):
                    task.order = order
                    if order.stop:
                        task.stop(Ending(how="broken", text="it was told to stop"))
