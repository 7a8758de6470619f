"""What all tasks of a worker share."""

import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from dtf.pool.connection import Connection
from dtf.pool.protocol.workers import Build
from dtf.pool.worker.cache import Cache
from dtf.pool.worker.devices import Cpus, Gpus
from dtf.pool.worker.sandboxes import Sandbox


@dataclass(frozen=True)
class WorkerContext:
    """The worker's connection, cache, sandbox and limits, as each of its tasks is handed them."""

    connection: Connection
    cache: Cache
    sandbox: Sandbox
    build: Build
    lent: Cpus | Gpus
    threads: int
    #: Whether a job has a network while it trains, and this machine's address in its island.
    has_network: bool
    address: str | None
    #: Makes the worker report soon.
    report_soon: Callable[[], None]
    #: Reads the devices anew.
    refresh_devices: Callable[[], None]
    #: The seconds between sends of a job's log and metrics.
    news_s: Callable[[], float]
    #: Is told how long the server has been away, and says whether to stop waiting for it.
    gives_up: Callable[[float], bool]
    #: By device id. A task holds the locks of its devices while it runs.
    locks: defaultdict[str, threading.Lock] = field(default_factory=lambda: defaultdict(threading.Lock))
