"""Sends a running job's log and metrics to the server. In an outage they wait on disk."""

import codecs
import json
import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from dtf.errors import DtfError
from dtf.metrics.jsonl import DRAFT_END
from dtf.pool.connection import Connection, Refused
from dtf.pool.protocol.base import LOG_BYTES, RECORD_BYTES
from dtf.pool.protocol.jobs import Record
from dtf.pool.protocol.workers import News, Order

#: JSON can make six bytes of one, and both must fit a message.
_LOG_PIECE, _METRICS_PIECE = 100_000, 200_000
#: The server keeps each step's first record. The leader is this many sends ahead, so that curves show one island's
#: times and memory, and not those of a newcomer's replay.
_HEAD_START = 3


class LogShipper:
    """A thread that follows a job's log and its metrics file, and sends what is new.

    The worker opens both files before the job runs, so the job cannot make it read any other file.
    """

    def __init__(
        self, connection: Connection, order: Callable[[], Order], log: Path, metrics: Path, pause_s: Callable[[], float]
    ) -> None:
        self._order, self._pause_s = order, pause_s
        self._connection, self._path = connection, f"/tasks/{order().id}/news"
        self.log, self._metrics = log.open("a+b", buffering=0), metrics.open("a+b", buffering=0)
        self._log_at = self._metrics_at = self._number = 0
        self._has_lost_metrics = False
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._sending = threading.Lock()
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._keep_sending, daemon=True)
        self._thread.start()

    def note(self, text: str) -> None:
        """Append a line of the worker's own to the job's log."""
        with suppress(OSError):
            self.log.write(f"dtf pool: {text}\n".encode(errors="replace"))

    def close(self) -> None:
        """Stop the thread, once all has been sent or never can be."""
        self._is_over.set()
        self._thread.join()
        self.log.close()
        self._metrics.close()

    def flush(self, metrics_end: int | None = None) -> None:
        """Send the log written so far, and the metrics up to the byte `metrics_end`, which defaults to all."""
        with self._sending:
            log_end = os.fstat(self.log.fileno()).st_size
            metrics_end = os.fstat(self._metrics.fileno()).st_size if metrics_end is None else metrics_end
            while (self._log_at < log_end or self._metrics_at < metrics_end) and (news := self._next(metrics_end)):
                try:
                    self._connection.send("POST", self._path, news)
                except Refused as refusal:
                    if refusal.status not in (413, 422):
                        raise
                    self._note_loss()

    def _keep_sending(self) -> None:
        is_last, sizes = False, deque([0], _HEAD_START + 1)
        with suppress(DtfError):
            while not is_last:
                is_last, island = self._is_over.wait(self._pause_s()), self._order().island
                sizes.append(os.fstat(self._metrics.fileno()).st_size)
                self.flush(sizes[0 if island and not island.is_keeper and not is_last else -1])

    def _next(self, metrics_end: int) -> News | None:
        lines = self._next_lines(metrics_end)
        is_full = sum(map(len, lines)) > _METRICS_PIECE
        has_log = self._log_at <= LOG_BYTES and not is_full
        text = os.pread(self.log.fileno(), _LOG_PIECE, self._log_at) if has_log else b""
        if len(text) == _LOG_PIECE:  # A line's mark holds for its own piece alone.
            text = text[: text.rfind(b"\n") + 1] or text
        if not text and not lines:
            return None
        self._log_at += len(text)
        self._metrics_at += sum(map(len, lines))
        self._number += 1
        news = News(number=self._number, log=self._decoder.decode(text))
        for line in lines:
            try:
                news.records.append(self._record(line))
            except (ValueError, TypeError, KeyError, RecursionError):
                self._note_loss()
                continue
            if line.endswith(DRAFT_END):
                news.drafts.append(len(news.records) - 1)
        return news

    def _next_lines(self, metrics_end: int) -> list[bytes]:
        """Whole lines within `_METRICS_PIECE`, or a single longer one, or a piece of one that no record can be."""
        unsent = max(0, metrics_end - self._metrics_at)
        for size in (_METRICS_PIECE, RECORD_BYTES):
            piece = os.pread(self._metrics.fileno(), min(size, unsent), self._metrics_at)
            lines = [line + b"\n" for line in piece.split(b"\n")[:-1]]
            if lines or len(piece) < size:
                return lines[: 1000 if size == _METRICS_PIECE else 1]
        return [piece]

    def _record(self, line: bytes) -> Record:
        run, values = json.loads(line)
        make = partial(Record, run=run, step=values["step"])
        with suppress(ValueError):
            return make(values=values)
        self._note_loss()
        kept: dict[str, object] = {}
        for name, value in values.items():  # Such as text that is not Unicode, which must not cost the step's loss.
            with suppress(ValueError):
                kept |= make(values={name: value}).values
        return make(values=kept)

    def _note_loss(self) -> None:
        if not self._has_lost_metrics:
            self._has_lost_metrics = True
            self.note("Some metrics cannot be sent to the server. metrics.jsonl has them: get it with `dtf fetch`.")
