"""metrics.jsonl: one JSON object a line, one line a step, in order. Beside it, its numbers again by column.

That second file is only a cache. Each of its blocks names the line that ends it, and counts only if that line is there.
"""

import json
import math
import os
import re
import zlib
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from dtf.link.channel import METRICS_COPY
from dtf.log import get_logger
from dtf.metrics.columns import BLOCK_RECORDS, MOST_NAMES, TOTAL, Record, Table, make_block

NAME = "metrics.jsonl"
COLUMNS_SUFFIX = ".columns"
#: Stands in the first record, as "version", and in the head of each block.
VERSION = 1
#: Ends the line of a step that may get more values. To a JSON parser it is white space.
DRAFT_END = b" \n"
#: Of a record's copy for a pool's server, which must fit one message.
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
    """With `is_complete` it has every name, even where the cache has had no room for all."""
    heads = _heads(path)
    if is_complete and any(len(head.places) > MOST_NAMES for head in heads):
        heads = []

    def stored(name: str, blocks: slice) -> list[bytes | None]:
        places = [head.places.get(name) for head in heads[blocks]]
        with suppress(FileNotFoundError), path.with_suffix(COLUMNS_SUFFIX).open("rb") as file:
            return [place and os.pread(file.fileno(), place[1], place[0]) for place in places]
        return [None] * len(places)

    rest = list(read(path, unwritten, heads[-1].lines_end if heads else 0))
    return Table((name for head in heads for name in head.places), stored, rest, is_complete=is_complete)


def glance(path: Path) -> tuple[float | None, list[dict[str, Any]]]:
    """The run's steps in all, as it last said, and its last records. It parses little, however long the run."""
    heads, total = _heads(path), None
    with path.open("rb") as file:
        file.seek(heads[-1].lines_end if heads else 0)
        said = re.findall(rb'"%b": ?(\d{1,15})[,}]' % TOTAL.encode(), file.read())
        size = file.tell()
    if said:
        total = float(said[-1])
    elif place := next((head.places[TOTAL] for head in reversed(heads) if TOTAL in head.places), None):
        with path.with_suffix(COLUMNS_SUFFIX).open("rb") as file:
            column = array("d", os.pread(file.fileno(), place[1], place[0]))
        total = next((it for it in reversed(column) if math.isfinite(it)), None)
    for tail_bytes in (1 << 14, 1 << 20, 1 << 24):
        if len(records := [record for record, _, _ in scan(path, max(0, size - tail_bytes))]) > 1:
            break
    return total, records


class _Head(NamedTuple):
    last_step: int
    #: Where the block ends in each of the two files.
    lines_end: int
    end: int
    last_line_bytes: int
    last_line_crc: int
    #: Each name's offset and size.
    places: dict[str, tuple[int, int]]


def _heads(path: Path) -> list[_Head]:
    heads: list[_Head] = []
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
            heads.append(_Head(found["last_step"], found["end"], file.seek(at), found["bytes"], found["crc"], places))
    try:
        with path.open("rb") as lines:
            while heads and not _ends_as_named(lines, heads[-1]):
                heads.pop()
    except OSError:
        return []
    return heads


def _ends_as_named(lines: IO[bytes], head: _Head) -> bool:
    line = os.pread(lines.fileno(), head.last_line_bytes, head.lines_end - head.last_line_bytes)
    return zlib.crc32(line) == head.last_line_crc


class Writer:
    """Appends records. The first replaces those from its step on, which a resumed run takes again."""

    def __init__(self, path: Path) -> None:
        self._path, self._columns = path, path.with_suffix(COLUMNS_SUFFIX)
        self._file: IO[bytes] | None = None
        self._failed = self._has_cut_copy = False
        self._copy: IO[bytes] | None = None
        self._copy_path, self._run = os.environ.get(METRICS_COPY), _encode(os.path.relpath(path.parent)).encode()
        self._block: list[Record] = []

    def write_draft(self, record: dict[str, Any]) -> None:
        """It stands until the next record replaces it, and so outlives a kill."""
        self.write(record, is_draft=True)
        self.close()

    def write(self, record: dict[str, Any], *, is_draft: bool = False) -> None:
        try:
            line, end = _encode(record).encode(), DRAFT_END if is_draft else b"\n"
            if self._copy_path:
                self._copy = self._copy or Path(self._copy_path).open("ab", buffering=0)  # noqa: SIM115
                self._copy.write(
                    b"[%b,%b]%b" % (self._run, line if len(line) <= COPY_BYTES else self._cut(record), end)
                )
            if self._file is None:
                self._file = self._open(record["step"])
                line = (
                    line if os.fstat(self._file.fileno()).st_size else _encode({**record, "version": VERSION}).encode()
                )
            self._file.write(line := line + end)
            if is_draft:
                return
            self._block.append(record)
            if len(self._block) == BLOCK_RECORDS:
                self._seal(line, os.fstat(self._file.fileno()).st_size)
        except OSError as error:
            if not self._failed:
                log.error("Cannot write %s: %s. Training goes on without those metrics.", self._path, error)
            self._failed = True
            self.close()  # Opening it again drops any half line.

    def close(self) -> None:
        for file in (self._file, self._copy):
            if file is not None:
                file.close()
        self._file = self._copy = None

    def _cut(self, record: dict[str, Any]) -> bytes:
        """The record without its largest values, within `COPY_BYTES`."""
        sizes = {name: len(_encode({name: value})) for name, value in record.items()}
        room, left_out = COPY_BYTES, {}
        for name in sorted(sizes, key=lambda name: (name not in ("step", "loss"), sizes[name])):
            if (room := room - sizes[name]) < 0:
                left_out[name] = sizes[name]
        if not self._has_cut_copy:
            self._has_cut_copy = True
            log.warning(
                "The metrics of step %d take over %d KiB. The pool's live copy leaves out the largest, such as %.100r. "
                "%s has them all: get it with `dtf fetch`.",
                *(record["step"], COPY_BYTES >> 10, [*left_out][-1], NAME),
            )
        return _encode({name: value for name, value in record.items() if name not in left_out}).encode()

    def _open(self, step: int) -> IO[bytes]:
        heads = [head for head in _heads(self._path) if head.last_step < step]
        with suppress(FileNotFoundError):
            os.truncate(self._columns, heads[-1].end if heads else 0)
        self._block, kept = [], heads[-1].lines_end if heads else 0
        for record, line, end in scan(self._path, kept):
            if record["step"] >= step:
                break
            self._block.append(record)
            kept = end
            if len(self._block) == BLOCK_RECORDS:
                self._seal(line, end)
        file = self._path.open("ab", buffering=0)
        os.ftruncate(file.fileno(), kept)
        return file

    def _seal(self, last_line: bytes, end: int) -> None:
        block, last_step, self._block = make_block(self._block), self._block[-1]["step"], []
        head = {"version": VERSION, "last_step": last_step, "end": end, "bytes": len(last_line)}
        rest = {"crc": zlib.crc32(last_line), "sizes": {name: len(data) for name, data in block.items()}}
        with self._columns.open("ab") as file:
            file.write(b"".join([_encode(head | rest).encode(), b"\n", *block.values()]))
