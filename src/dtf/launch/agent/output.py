"""Ranks' output: whole lines to the terminal, and everything to the logs."""

import re
import shutil
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO

from dtf import renames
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
        """Write whole lines to "stdout" or "stderr". `speaker` is the rank that they are from."""
        with self._lock:
            if stream == "stderr":
                self.last_speaker = speaker
            self._put("stderr", _ERASE if self._status else b"")
            self._put(stream, lines)
            self._put("stderr", self._status)

    def show_status(self, text: bytes) -> None:
        """Replace the status line."""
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


class LogFiles:
    """The log files: one for each of this machine's ranks, with both streams, one for restarts, one for a failure."""

    def __init__(self, directory: Path | None) -> None:
        self._directory = directory
        self._lock = threading.Lock()
        self._files: dict[str, IO[bytes]] = {}
        self._failed = self._is_made = False

    @property
    def directory(self) -> Path | None:
        """Where the logs are at this moment. None if there are to be none, or their folder has been deleted."""
        return None if self._directory is None or renames.is_gone(self._directory) else renames.locate(self._directory)

    def write(self, name: str, lines: bytes, *, anew: bool = False) -> None:
        """Append to `name`.log, without colours. With `anew`, a file that is not open yet is emptied first."""
        with self._lock:
            if self._directory is None:
                return
            try:
                if name not in self._files:
                    if not self._is_made:
                        self._make(self._directory, self._directory)
                    path = renames.pinned(self._directory / f"{name}.log")
                    self._files[name] = path.open("wb" if anew else "ab", buffering=0)
                self._files[name].write(re.sub(rb"\x1b\[[0-9;]*m", b"", lines) if b"\x1b" in lines else lines)
            except OSError as error:
                if not self._failed:
                    text = "Cannot write the logs in %s: %s. The job goes on without them."
                    log.warning(text, self._directory, error.strerror)
                self._failed = True

    def move(self, directory: Path, *, with_contents: bool) -> None:
        """Write to `directory` from now on. With `with_contents`, move what has been written so far there too."""
        with self._lock:
            before = self.directory
            try:
                self._make(directory, renames.pinned(directory.parent) / directory.name)
            except (OSError, ValueError):
                return  # It is on rank 0's machine, and this one has no such place.
            self._directory, after = directory, renames.locate(directory)
            for name, file in self._files.items():
                file.close()
                if with_contents and before and before.resolve() != after.resolve():
                    with suppress(OSError):
                        with (before / f"{name}.log").open("rb") as old, (after / f"{name}.log").open("ab") as new:
                            shutil.copyfileobj(old, new)
                        (before / f"{name}.log").unlink()
            self._files.clear()

    def stop(self) -> None:
        """Write nothing more until the next `move`."""
        with self._lock:
            self._directory = None

    def _make(self, directory: Path, place: Path) -> None:
        place.mkdir(parents=True, exist_ok=True)
        renames.follow(directory, place)
        self._is_made = True

    def close(self) -> None:
        for file in self._files.values():
            file.close()


class LineBuffer:
    """Buffers a stream and hands out whole lines. A carriage return ends a line too, as in progress bars."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, chunk: bytes) -> bytes:
        """Add bytes, and return the lines that are now complete."""
        data = self._rest + chunk
        # A final carriage return waits, since it may be the first half of CRLF.
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, len(data) - 1)) + 1
        if len(data) - end > LINE_LIMIT:
            self._rest = b""
            return data + b"\n"
        self._rest = data[end:]
        return data[:end]

    def finish(self) -> bytes:
        """At the end of the stream: the incomplete last line, if any."""
        rest, self._rest = self._rest, b""
        return rest + b"\n" if rest else b""


class StderrBuffer:
    """A rank's stderr. Tracebacks are held back, so that a failed job shows one of them and not every rank's."""

    def __init__(self) -> None:
        self.held = b""
        self.held_since: float | None = None
        self.hold_s = HOLD_S
        self._tail = b""

    def feed(self, lines: bytes, now: float) -> bytes:
        """Add lines, and return those to show now."""
        self._tail = (self._tail + lines)[-_TAIL_LIMIT:]
        if self.held_since is None and (start := _TRACEBACK.search(lines)):
            self.held_since, self.held = now, lines[start.start() :]
            return lines[: start.start()]
        if self.held_since is None:
            return lines
        self.held += lines
        return self.release() if now - self.held_since > self.hold_s or len(self.held) > LINE_LIMIT else b""

    def release(self) -> bytes:
        """Return what has been held back, and stop holding."""
        held, self.held, self.held_since = self.held, b"", None
        return held

    def tail(self) -> str:
        """The traceback that is held back, or else the last 20 lines."""
        words = self.held[-_TAIL_LIMIT:] or b"".join(self._tail.splitlines(keepends=True)[-20:])
        return words.decode(errors="replace")
