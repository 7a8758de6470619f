"""Reads and writes metrics.jsonl, which has one JSON object for each step, in order.

Beside it lies metrics.columns, a cache of the same numbers by column, with which a long run opens quickly. Each block
of the cache has a header with the checksum of its last line in metrics.jsonl, and counts only if that line is still
there.
"""

import json
import math
import os
import shutil
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from dtf import renames
from dtf.files import write_whole
from dtf.log import get_logger
from dtf.metrics.columns import BLOCK_RECORDS, MOST_NAMES, RUN, Record, Table, make_block
from dtf.rpc.channel import METRICS_COPY

NAME = "metrics.jsonl"
COLUMNS_SUFFIX = ".columns"
#: Stands in the first record, as "version", and in the header of each block.
VERSION = 1
#: Ends the line of a step that may get more values. To a JSON parser it is white space.
DRAFT_END = b" \n"
#: The size limit of a record's copy for a pool's server, which must fit one message.
COPY_BYTES = 512 << 10

log = get_logger()
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def read(path: Path, unwritten: Sequence[dict[str, Any]] = (), start: int = 0) -> Iterator[dict[str, Any]]:
    """The records as they will be once `unwritten` has replaced those from its first step on."""
    replaced = unwritten[0]["step"] if unwritten else math.inf
    yield from (record for record, _, _ in scan(path, start) if record["step"] < replaced)
    yield from unwritten


def scan(path: Path, start: int = 0) -> Iterator[tuple[dict[str, Any], bytes, int]]:
    """Each whole record, with its line and the offset of its end. A line that a kill cut short is passed over."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        end = file.seek(start)
        for line in file:
            end += len(line)
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                continue
            if line.endswith(b"\n") and isinstance(record, dict) and type(record.get("step")) is int:
                yield record, line, end


def table(path: Path, unwritten: Sequence[dict[str, Any]] = (), *, is_complete: bool = True) -> Table:
    """The run's metrics by column. With `is_complete` it has every name, even those that did not fit the cache."""
    headers = _read_headers(path)
    if is_complete and any(len(header.places) > MOST_NAMES for header in headers):
        headers = []

    def stored(name: str, blocks: slice) -> list[bytes | None]:
        places = [header.places.get(name) for header in headers[blocks]]
        with suppress(FileNotFoundError), path.with_suffix(COLUMNS_SUFFIX).open("rb") as file:
            return [place and os.pread(file.fileno(), place[1], place[0]) for place in places]
        return [None] * len(places)

    rest = list(read(path, unwritten, headers[-1].lines_end if headers else 0))
    return Table((name for header in headers for name in header.places), stored, rest, is_complete=is_complete)


def tail(path: Path) -> list[dict[str, Any]]:
    """The run's last few records: two or more, if it has them."""
    size = path.stat().st_size
    for tail_bytes in (1 << 14, 1 << 20, 1 << 24):
        if len(records := [record for record, _, _ in scan(path, max(0, size - tail_bytes))]) > 1:
            break
    return records


class _BlockHeader(NamedTuple):
    """Describes one block of the cache."""

    last_step: int
    #: Where the block ends in each of the two files.
    lines_end: int
    end: int
    last_line_bytes: int
    last_line_crc: int
    #: Each name's offset and size.
    places: dict[str, tuple[int, int]]


def _read_headers(path: Path) -> list[_BlockHeader]:
    """The headers of the cache's blocks, as far as they are whole and still match metrics.jsonl."""
    headers: list[_BlockHeader] = []
    with (
        suppress(OSError, ValueError, TypeError, KeyError, AttributeError),
        path.with_suffix(COLUMNS_SUFFIX).open("rb") as file,
    ):
        size = os.fstat(file.fileno()).st_size
        while (found := json.loads(file.readline()))["version"] == VERSION:
            at, places = file.tell(), {}
            for name, length in found["sizes"].items():
                places[name], at = (at, length), at + length
            if not file.tell() < at <= size:
                break
            headers.append(
                _BlockHeader(found["last_step"], found["end"], file.seek(at), found["bytes"], found["crc"], places)
            )
    try:
        with path.open("rb") as lines:
            while headers and not _matches_last_line(lines, headers[-1]):
                headers.pop()
    except OSError:
        return []
    return headers


def _matches_last_line(lines: IO[bytes], header: _BlockHeader) -> bool:
    line = os.pread(lines.fileno(), header.last_line_bytes, header.lines_end - header.last_line_bytes)
    return zlib.crc32(line) == header.last_line_crc


def roll_back(path: Path, step: int) -> Path | None:
    """Drop the records from `step` on. If there are any, the whole file is first copied; returns that copy."""
    if not any(record["step"] >= step for record in read(path)):
        return None
    copy = path.with_name(f"rolled-back-{time.time_ns()}-{NAME}")
    write_whole(copy, lambda new: shutil.copyfile(path, new))
    Writer(path).open_at(step).close()
    return copy


class Writer:
    """Appends records to metrics.jsonl and its cache.

    The first record replaces those from its step on, which a resumed run takes again.
    """

    def __init__(self, path: Path) -> None:
        self._given = path
        self._file: IO[bytes] | None = None
        self._failed = self._has_warned_of_size = False
        self._copy: IO[bytes] | None = None
        self._copy_path, self._run = os.environ.get(METRICS_COPY), _encode(os.path.relpath(path.parent)).encode()
        self._block: list[Record] = []
        #: What the run was given, which a pool's server gets with the next record.
        self.for_server: dict[str, Any] | None = None

    @property
    def _path(self) -> Path:
        return renames.pinned(self._given)

    @property
    def _columns(self) -> Path:
        return self._path.with_suffix(COLUMNS_SUFFIX)

    def write_draft(self, record: dict[str, Any]) -> None:
        """Writes a record that the next one replaces, so that a step that is still being logged outlives a kill."""
        self.write(record, is_draft=True)
        self.close()

    def write(self, record: dict[str, Any], *, is_draft: bool = False) -> None:
        """Appends a record. A failure to write is logged once, and does not stop training."""
        try:
            line, end = _encode(record).encode(), DRAFT_END if is_draft else b"\n"
            if self._copy_path:
                self._copy = self._copy or Path(self._copy_path).open("ab", buffering=0)  # noqa: SIM115
                sent = {**record, RUN: self.for_server} if self.for_server else record
                copied = _encode(sent).encode() if self.for_server else line
                copied = copied if len(copied) <= COPY_BYTES else self._truncated(sent)
                self.for_server = None
                self._copy.write(b"[%b,%b]%b" % (self._run, copied, end))
            if self._file is None:
                self._file = self.open_at(record["step"])
                if not os.fstat(self._file.fileno()).st_size:
                    line = _encode({**record, "version": VERSION}).encode()
            self._file.write(line := line + end)
            if is_draft:
                return
            self._block.append(record)
            if len(self._block) == BLOCK_RECORDS:
                self._write_block(line, os.fstat(self._file.fileno()).st_size)
        except OSError as error:
            if not self._failed:
                text = "Cannot write %s: %s. Training goes on without those metrics."
                log.error(text, renames.locate(self._given), error.strerror)
            self._failed = True
            self.close()  # Opening it again drops any half line.

    def close(self) -> None:
        """Closes the files. A further `write` opens them again."""
        for file in (self._file, self._copy):
            if file is not None:
                file.close()
        self._file = self._copy = None

    def _truncated(self, record: dict[str, Any]) -> bytes:
        """The record without its largest values, within `COPY_BYTES`."""
        sizes = {name: len(_encode({name: value})) for name, value in record.items()}
        room, left_out = COPY_BYTES, {}
        for name in sorted(sizes, key=lambda name: (name not in ("step", "loss"), sizes[name])):
            if (room := room - sizes[name]) < 0:
                left_out[name] = sizes[name]
        if not self._has_warned_of_size:
            self._has_warned_of_size = True
            log.warning(
                "The metrics of step %d take over %d KiB. The pool's live copy leaves out the largest, such as %.100r. "
                "%s has them all: get it with `dtf fetch`.",
                *(record["step"], COPY_BYTES >> 10, [*left_out][-1], NAME),
            )
        return _encode({name: value for name, value in record.items() if name not in left_out}).encode()

    def open_at(self, step: int) -> IO[bytes]:
        """Opens metrics.jsonl for appending, after cutting both files back to the records before `step`."""
        headers = [header for header in _read_headers(self._path) if header.last_step < step]
        with suppress(FileNotFoundError):
            os.truncate(self._columns, headers[-1].end if headers else 0)
        self._block, kept = [], headers[-1].lines_end if headers else 0
        for record, line, end in scan(self._path, kept):
            if record["step"] >= step:
                break
            self._block.append(record)
            kept = end
            if len(self._block) == BLOCK_RECORDS:
                self._write_block(line, end)
        file = self._path.open("ab", buffering=0)
        os.ftruncate(file.fileno(), kept)
        return file

    def _write_block(self, last_line: bytes, end: int) -> None:
        block, last_step, self._block = make_block(self._block), self._block[-1]["step"], []
        header = {"version": VERSION, "last_step": last_step, "end": end, "bytes": len(last_line)}
        rest = {"crc": zlib.crc32(last_line), "sizes": {name: len(data) for name, data in block.items()}}
        with self._columns.open("ab") as file:
            file.write(b"".join([_encode(header | rest).encode(), b"\n", *block.values()]))
