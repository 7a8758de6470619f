"""Lets each rank read its own slices of a file of weights, once it is known to have the same file as rank 0."""

import hashlib
import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np

from dtf.checkpoint.format import slices, tensors
from dtf.checkpoint.format.index import Slice
from dtf.checkpoint.format.shard_spec import ShardSpec
from dtf.errors import DtfError
from dtf.launch.recovery import reports

_SAMPLES, _SAMPLE_BYTES = 16, 4096


def identity(files: Iterable[Path]) -> str:
    """A value that is equal on two hosts if they have these very files, on a shared file system.

    A copy, or an older file of the same name, has another inode or other times. Samples of the contents tell apart
    files that hosts with identical disks have written at the same moment.
    """
    digest = hashlib.sha256()
    for path in files:
        # NFS may answer a plain stat from its cache, but asks the server when a file is opened.
        with path.open("rb", 0) as file:
            status = os.fstat(file.fileno())
            digest.update(repr([status.st_ino, status.st_size, status.st_mtime_ns]).encode())
            for sample in range(_SAMPLES + 1):
                offset = max(0, status.st_size - _SAMPLE_BYTES) * sample // _SAMPLES
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return digest.hexdigest()


def changed(source: object) -> DtfError:
    """The error for files whose `identity` is not what it was when the ranks began to read."""
    return DtfError(f"{source} was changed while it was being read. Load it again.")


class Reader(tensors.Reader):
    """Reads pieces of tensors as bytes."""

    def read_bytes(self, name: str, spec: ShardSpec) -> slices.Bytes:
        """One piece, without reading the rest of its tensor."""
        stored = self._stored[name]
        shape, item_bytes = stored.header.shape, stored.header.item_bytes
        array = np.empty((*spec.local_shape, item_bytes), np.uint8)
        with stored.path.open("rb") as file:
            for in_whole, in_piece in ShardSpec.whole(shape).overlap(spec):
                runs = tuple((run.start, run.stop) for run in in_whole)
                block = Slice(str(stored.path), stored.start, shape, item_bytes, runs)
                slices.fill(array, in_piece, partial(slices.read, file, block))
        reports.heartbeat.note_progress()
        return array
