"""Ranks' output: whole lines to the terminal, and everything to the logs."""

import re
import shutil
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO

from dtf.log import get_logger

#: Longer lines are passed on in pieces.
LINE_LIMIT = 1 << 20
#: A traceback is kept back for this long, in case its rank is about to fail, and longer once that is on its way out.
HOLD_S, EXITING_HOLD_S = 5.0, 60.0

_TAIL_LIMIT = 1 << 16
_TRACEBACK = re.compile(rb"^.{0,24}Traceback \(most recent call last\):|^terminate called", re.MULTILINE)
_ERASE = b"\r\x1b[K"

log = get_logger()


class Console:
    """The supervisor's stdout and stderr, shared by all ranks, with a status line kept at the bottom."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._status = b""
        #: Who last wrote to stderr.
        self.last_speaker: object = None

    def write(self, stream: str, lines: bytes, speaker: object = None) -> None:
        with self._lock:
            if stream == "stderr":
                self.last_speaker = speaker
            self._put("stderr", _ERASE if self._status else b"")
            self._put(stream, lines)
            self._put("stderr", self._status)

    def show_status(self, text: bytes) -> None:
        with self._lock:
            if text or self._status:
                self._put("stderr", _ERASE + text)
            self._status = text

    @staticmethod
    def _put(stream: str, data: bytes) -> None:
        target = getattr(sys, stream)
        if not data or target is None:
            return
        with suppress(OSError, ValueError):  # A closed pipe, as after `| head`, must not end the job.
            if hasattr(target, "buffer"):
                target.flush()
                target.buffer.write(data)
            else:  # A notebook.
                target.write(data.decode(errors="replace"))
            target.flush()


class Logs:
    """Files by name: one for each of this machine's ranks, with both streams, one for restarts, one for a failure."""

    def __init__(self, directory: Path | None) -> None:
        self.directory = directory
        self._lock = threading.Lock()
        self._files: dict[str, IO[bytes]] = {}
        self._failed = False

    def write(self, name: str, lines: bytes, *, anew: bool = False) -> None:
        with self._lock:
            if self.directory is None:
                return
            try:
                if name not in self._files:
                    self.directory.mkdir(parents=True, exist_ok=True)
                    self._files[name] = (self.directory / f"{name}.log").open("wb" if anew else "ab", buffering=0)
                self._files[name].write(re.sub(rb"\x1b\[[0-9;]*m", b"", lines) if b"\x1b" in lines else lines)
            except OSError as error:
                if not self._failed:
                    log.warning("Cannot write the logs: %s. The job goes on without them.", error)
                self._failed = True

    def move(self, directory: Path, *, with_past: bool) -> None:
        """Go on in `directory`; `with_past` takes along what has been written so far."""
        try:
            directory.mkdir(parents=True, exist_ok=True)
        except (OSError, ValueError):
            return  # It is on rank 0's machine, and this one has no such place.
        with self._lock:
            for name, file in self._files.items():
                file.close()
                if with_past and Path(file.name).parent.resolve() != directory.resolve():
                    with suppress(OSError):
                        with (
                            Path(file.name).open("rb") as old,
                            (directory / f"{name}.log").open("ab") as new,
                        ):
                            shutil.copyfileobj(old, new)
                        Path(file.name).unlink()
            self._files.clear()
            self.directory = directory

    def close(self) -> None:
        for file in self._files.values():
            file.close()


class Lines:
    """Cuts a stream after its last line end. A carriage return counts, as progress bars end with one."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, chunk: bytes) -> bytes:
        data = self._rest + chunk
        # A final carriage return waits, since it may be the first half of CRLF.
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, len(data) - 1)) + 1
        if len(data) - end > LINE_LIMIT:
            self._rest = b""
            return data + b"\n"
        self._rest = data[end:]
        return data[:end]

    def finish(self) -> bytes:
        rest, self._rest = self._rest, b""
        return rest + b"\n" if rest else b""


class Errors:
    """A rank's stderr. Tracebacks are kept back, so that a job can end with one of them instead of all."""

    def __init__(self) -> None:
        self.held = b""
        self.held_since: float | None = None
        self.hold_s = HOLD_S
        self._tail = b""

    def feed(self, lines: bytes, now: float) -> bytes:
        """What to show now."""
        self._tail = (self._tail + lines)[-_TAIL_LIMIT:]
        if self.held_since is None and (start := _TRACEBACK.search(lines)):
            self.held_since, self.held = now, lines[start.start() :]
            return lines[: start.start()]
        if self.held_since is None:
            return lines
        self.held += lines
        return self.release() if now - self.held_since > self.hold_s or len(self.held) > LINE_LIMIT else b""

    def release(self) -> bytes:
        held, self.held, self.held_since = self.held, b"", None
        return held

    def last_words(self) -> str:
        words = self.held[-_TAIL_LIMIT:] or b"".join(self._tail.splitlines(keepends=True)[-20:])
        return words.decode(errors="replace")
