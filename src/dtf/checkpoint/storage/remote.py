"""A run in object storage. Each rank writes its share to a local folder, and then uploads it."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path

from dtf import renames, rundir
from dtf.checkpoint.format.manifest import NAME, FileChecksum, Manifest
from dtf.checkpoint.storage import fence
from dtf.checkpoint.storage.base import ROLLBACK, UNFINISHED, CheckpointStorage, name_of, steps_among
from dtf.checkpoint.storage.local import ScratchStorage
from dtf.checkpoint.storage.object_store import ObjectStore
from dtf.errors import DtfError
from dtf.files import write_whole
from dtf.metrics import jsonl

#: Holds a numbered lease of each job that has written the run. Only one job can create each number.
_WRITERS = ".writers"


class RemoteStorage(CheckpointStorage):
    """Keeps checkpoints under a URL, and this host's share of the newest one in the local directory `run`.

    Rank 0 manages it, and uploads the run's metrics with each checkpoint. Other ranks only `upload` and `download`.
    """

    def __init__(self, url: str, run: Path, keep: int | None) -> None:
        super().__init__(run / "staging", keep)
        self.staging = ScratchStorage(run / "staging")
        self._url, self._metrics = url, run / jsonl.NAME
        #: The number of this job's lease.
        self._lease_number = 0
        #: The files of the last checkpoint that is known to be whole there.
        self._stored: dict[FileChecksum, str] = {}

    @cached_property
    def _store(self) -> ObjectStore:
        return ObjectStore(self._url)

    def require_package(self) -> None:
        """Raise unless fsspec knows the URL."""
        _ = self._store

    @property
    def label(self) -> str:
        return f"{rundir.without_password(self._url)}/checkpoints"

    def folders(self) -> list[int]:
        return steps_among(name.split("/")[1] for name in self._store.sizes("checkpoints") if name.count("/") > 1)

    def steps(self) -> list[int]:
        names = (name.split("/") for name in self._store.sizes("checkpoints"))
        return steps_among(parts[1] for parts in names if parts[2:] == [NAME])

    def prepare(self) -> None:
        if not self._list_steps():
            steps = steps_among(self._store.names())
            rundir.refuse_checkpoints(self._store.label, map(name_of, steps), self._store.read)
        metrics = renames.pinned(self._metrics)
        if len(stored := self._store.read(jsonl.NAME)) > (metrics.stat().st_size if metrics.exists() else 0):
            write_whole(metrics, lambda path: path.write_bytes(stored))

    def note_whole(self, manifest: Manifest) -> None:
        """Remember the files of a checkpoint that is whole in the store, for `copy_unchanged`."""
        self._stored = {shard: _name(manifest.step, file) for file, shard in manifest.shards.items()}

    def copy_unchanged(self, manifest: Manifest) -> list[str]:
        """Copy those files within the store that the last checkpoint has too, such as frozen weights. Returns them."""
        copied = []
        for file, shard in manifest.shards.items():
            if shard in self._stored:
                self.claim()  # fsspec has no conditional copy.
                with suppress(DtfError):
                    self._store.copy(self._stored[shard], _name(manifest.step, file))
                    copied.append(file)
        return copied

    def upload(self, step: int, file: str) -> bool:
        """On any rank: upload a local file, unless the store has one of that name. Returns whether it did."""
        return self._store.create(_name(step, file), self.folder(step) / file)

    def upload_as_owner(self, step: int, file: str) -> None:
        """However long an upload takes, it never replaces a file of a job that has taken over meanwhile."""
        if not self.upload(step, file):
            self.claim()  # If this passes, the file is from a job that has been superseded.
            self._store.upload(self.folder(step) / file, _name(step, file))

    def download(self, step: int, file: str) -> bool:
        """On any rank: copy a file to the local folder. Returns whether the store has it."""
        return self._store.download(_name(step, file), self.folder(step) / file)

    def uploaded(self, step: int) -> list[str]:
        """The files of a step that rank 0 sees in the store."""
        return self._files_in(step)

    def _write_manifest(self, step: int, text: bytes) -> None:
        # In a directory that stands in for a deleted one, the metrics lack their beginning.
        if (metrics := renames.pinned(self._metrics)).exists() and not self._has_lost_directory:
            self._store.write(jsonl.NAME, metrics.read_bytes())
        if not self._store.create(_name(step, NAME), text):
            self.claim()
            self._store.write(_name(step, NAME), text)

    def _store_metrics(self, copy: Path) -> None:
        self._store.upload(copy, copy.name)
        self._store.write(jsonl.NAME, renames.pinned(self._metrics).read_bytes())

    def _files_in(self, step: int) -> list[str]:
        return [name.removeprefix(_name(step)) for name in self._store.sizes(_name(step))]

    def _read(self, step: int, file: str) -> bytes:
        return self._store.read(_name(step, file))

    def _create_folder(self, step: int, marker: bytes) -> None:
        self._store.write(_name(step, UNFINISHED), marker)

    def _delete(self, step: int, file: str) -> None:
        self._store.delete(_name(step, file))

    def _mark_unfinished(self, step: int) -> None:
        self._store.copy(_name(step, NAME), _name(step, UNFINISHED))
        self._delete(step, NAME)

    def _remove_if_empty(self, step: int) -> None:
        self._store.remove_if_empty(_name(step))

    def _rename(self, step: int, name: str) -> None:
        files = sorted(self._files_in(step), key=lambda file: file == NAME)
        for file in files:
            self._store.copy(_name(step, file), f"checkpoints/{name}/{file}")
        for file in reversed(files):  # The manifest comes last and goes first, so that no half is taken for a whole.
            self._delete(step, file)
        self._remove_if_empty(step)

    def _read_rollback(self) -> bytes:
        return self._store.read(f"checkpoints/{ROLLBACK}")

    def _write_rollback(self, text: bytes) -> None:
        self._store.write(f"checkpoints/{ROLLBACK}", text)

    def _read_rival_lease(self) -> bytes:
        return self._store.read(_lease_name(self._lease_number + 1))

    def _write_lease(self) -> None:
        turn = max((int(name) for name in self._store.names(_WRITERS) if name.isdecimal()), default=0)
        found = self._store.read(_lease_name(turn))
        if (lease := fence.new_lease(found, self.label)) != found:
            turn += 1
            self._store.create(_lease_name(turn), lease)
            # Of two jobs that start at once, one ends here.
            fence.check(self._store.read(_lease_name(turn)), self.label)
        self._lease_number = turn


def _name(step: int, file: str = "") -> str:
    return f"checkpoints/{name_of(step)}/{file}"


def _lease_name(turn: int) -> str:
    return f"{_WRITERS}/{turn:08}"
