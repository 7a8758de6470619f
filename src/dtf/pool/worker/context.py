"""What all tasks of a worker share."""

import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from dtf.pool.connection import Connection
from dtf.pool.protocol.workers import Build
from dtf.pool.worker.cache import Cache
from dtf.pool.worker.sandboxes import Sandbox


@dataclass(frozen=True)
class WorkerContext:
    connection: Connection
    cache: Cache
    sandbox: Sandbox
    build: Build
    has_gpus: bool
    #: The lender's limit for each rank's device, given the number of a job's ranks here.
    allowed_bytes: Callable[[int], int | None]
    threads: int
    #: Whether a job has a network while it trains, and this machine's address in its island.
    has_network: bool
    address: str | None
    #: Makes the worker report soon.
    tell: Callable[[], None]
    #: Reads the devices anew.
    look: Callable[[], None]
    news_s: Callable[[], float]
    #: Is told how long the server has been away, and says whether to stop waiting for it.
    gives_up: Callable[[float], bool]
    locks: defaultdict[str, threading.Lock] = field(default_factory=lambda: defaultdict(threading.Lock))
