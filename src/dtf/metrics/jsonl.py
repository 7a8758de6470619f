"""metrics.jsonl: one JSON object a line, one line a step, in order."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from dtf.link.channel import METRICS_COPY
from dtf.log import get_logger

NAME = "metrics.jsonl"
#: Stands in the first record, as "version".
VERSION = 1

log = get_logger()


def read(path: Path) -> Iterator[dict[str, Any]]:
    return (record for record, _ in _scan(path))


def _scan(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Each whole record with the offset of its end. A line that a kill cut short is passed over."""
    if not path.is_file():
        return
    end = 0
    with path.open("rb") as file:
        for line in file:
            end += len(line)
            try:
                record = json.loads(line)
            except ValueError:
                continue
            if line.endswith(b"\n") and isinstance(record, dict) and isinstance(record.get("step"), int):
                yield record, end


class Writer:
    """Appends records. The first replaces those from its step on, which a resumed run takes again."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: IO[bytes] | None = None
        self._failed = False
        self._copy, self._run = os.environ.get(METRICS_COPY), os.path.relpath(path.parent)

    def write(self, record: dict[str, Any]) -> None:
        try:
            if self._copy:
                with Path(self._copy).open("ab") as copy:
                    copy.write(json.dumps([self._run, record]).encode() + b"\n")
            if self._file is None:
                kept = max((end for old, end in _scan(self._path) if old["step"] < record["step"]), default=0)
                self._file = self._path.open("ab", buffering=0)
                os.ftruncate(self._file.fileno(), kept)
                if not kept:
                    record = {**record, "version": VERSION}
            self._file.write(json.dumps(record).encode() + b"\n")
        except OSError as error:
            if not self._failed:
                log.error("Cannot write %s: %s. Training goes on without those metrics.", self._path, error)
            self._failed = True
            self.close()  # Opening it again drops any half line.

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None
