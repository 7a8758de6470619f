"""Work that all ranks do at once, and that fails on all of them if it fails on one."""

import socket
import threading
from collections.abc import Callable, Sequence
from typing import Any

from dtf.checkpoint.storage.fence import Superseded
from dtf.errors import DiskFull, DtfError, UsageError, kind_of_write_error
from dtf.rpc.control import Control

_KINDS = {kind.__name__: kind for kind in (Superseded, UsageError, DiskFull, DtfError)}
#: Of one rank. They keep a disk and a link busy together.
_MOST_THREADS = 4


class RankFailed(Exception):
    """One rank's part of the work has failed. All ranks are still in step."""

    def __init__(self, host: str, reason: str, kind: type[DtfError], is_explained: bool) -> None:
        super().__init__(reason if is_explained else f"On {host}: {reason.rstrip('.')}.")
        self.host, self.reason, self.kind = host, reason, kind
        #: Whether the reason is one of dtf's own messages, which say what to do.
        self.is_explained = is_explained


def on_all_ranks(job: Control, what: str, action: Callable[[], Any]) -> list[Any]:
    """Every rank's JSON result of `action`. If it raises on any rank, every rank raises the first such error."""
    try:
        return attempt_on_all_ranks(job, what, action)
    except RankFailed as failure:
        raise failure.kind(str(failure)) from None


def attempt_on_all_ranks(job: Control, what: str, action: Callable[[], Any]) -> list[Any]:
    """Like `on_all_ranks`, but raises RankFailed, which can be told from the DtfError for a lost rank."""
    result, failure = None, None
    try:
        result = action()
    except Exception as error:
        kind = next((kind for kind in _KINDS.values() if isinstance(error, kind)), kind_of_write_error(error))
        failure = [socket.gethostname(), str(error) or repr(error), kind.__name__, isinstance(error, DtfError)]

    def decide(sent: list[Any]) -> list[Any]:
        first = next((failure for _, failure in sent if failure), None)
        return [None if first else [result for result, _ in sent], first]

    results, first = job.gather_and_broadcast(what, [result, failure], decide)
    if first:
        host, reason, name, is_explained = first
        raise RankFailed(host, reason, _KINDS[name], is_explained)
    return list(results)


def in_threads(actions: Sequence[Callable[[], object]]) -> None:
    """Run the actions, a few at a time, and raise the first error.

    An executor would refuse them once the script has ended, which it may do while its checkpoint is being written.
    """
    waiting, errors = list(reversed(actions)), list[BaseException]()

    def work() -> None:
        while not errors:
            try:
                action = waiting.pop()
            except IndexError:
                return
            try:
                action()
            except BaseException as error:
                errors.append(error)

    threads = [threading.Thread(target=work, daemon=True) for _ in range(min(len(actions), _MOST_THREADS) - 1)]
    for thread in threads:
        thread.start()
    work()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
