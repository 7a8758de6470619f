"""A run in object storage. Checkpoints are written and checked in a local folder, and copied whole."""

import shutil
from contextlib import suppress
from pathlib import Path

from dtf.errors import DtfError
from dtf.metrics import jsonl
from dtf.store import fence
from dtf.store.bucket import Bucket
from dtf.store.files import write_whole
from dtf.store.manifest import NAME, Manifest, Shard
from dtf.store.shelf import Shelf, steps_among


class RemoteShelf(Shelf):
    """`run` is the local directory, with the metrics, which travel with the checkpoints. It keeps one checkpoint."""

    def __init__(self, url: str, run: Path, keep: int | None) -> None:
        super().__init__(run / "staging", keep)
        self._bucket, self._metrics = Bucket(url), run / jsonl.NAME
        self.label = f"{self._bucket.label}/checkpoints"
        self._last_step: int | None = None
        #: The files of the last checkpoint that is known to be whole there.
        self._stored: dict[Shard, str] = {}

    def folders(self) -> list[int]:
        return steps_among(name.split("/")[1] for name in self._bucket.sizes("checkpoints") if "/" in name)

    def steps(self) -> list[int]:
        steps = steps_among(name.split("/")[1] for name in self._bucket.sizes("checkpoints") if name.endswith(NAME))
        self._last_step = max(steps, default=-1)
        return steps

    def last_step(self) -> int:
        """Training waits for this, so the storage is asked only once."""
        return super().last_step() if self._last_step is None else self._last_step

    def prepare(self) -> None:
        self._last_step = None
        size = self._metrics.stat().st_size if self._metrics.exists() else 0
        if len(stored := self._bucket.read(jsonl.NAME)) > size:
            write_whole(self._metrics, lambda path: path.write_bytes(stored))

    def guard(self) -> None:
        """The local folder is this launch's own, and is filled even while the storage is down."""

    def _name(self, step: int, file: str = "") -> str:
        return f"checkpoints/{self.path(step).name}/{file}"

    def _open(self, step: int) -> Manifest:
        shutil.rmtree(self.directory, ignore_errors=True)
        for name in self._bucket.sizes(self._name(step)):
            self._bucket.download(name, self.path(step) / name.removeprefix(self._name(step)))
        manifest = super()._open(step)
        self._stored = {shard: self._name(step, file) for file, shard in manifest.shards.items()}
        return manifest

    def _publish(self, step: int) -> None:
        for old in super().folders():
            if old != step:
                super()._remove(old)
        try:
            self._upload(step)
        except fence.Superseded:
            raise
        except DtfError as error:
            raise DtfError(f"{error} Until the next save, `dtf checkpoint` can read it in {self.path(step)}") from None

    def _upload(self, step: int) -> None:
        shards = Manifest.read(self.path(step), verify=False).shards
        self.claim()
        self._bucket.remove(self._name(step))
        for file, shard in shards.items():
            with suppress(KeyError, DtfError):  # Frozen weights need not travel again.
                self._bucket.copy(self._stored[shard], self._name(step, file))
                continue
            self._bucket.upload(self.path(step) / file, self._name(step, file))
        self.claim()
        if self._metrics.exists():
            self._bucket.write(jsonl.NAME, self._metrics.read_bytes())
        self._bucket.upload(self.path(step) / NAME, self._name(step, NAME))
        self._last_step, self._stored = step, {shard: self._name(step, file) for file, shard in shards.items()}

    def _rename(self, step: int, name: str) -> None:
        for file in self._bucket.sizes(self._name(step)):
            self._bucket.copy(file, f"checkpoints/{name}/{file.removeprefix(self._name(step))}")
        self._remove(step)
        self._last_step = None

    def _remove(self, step: int) -> None:
        self._bucket.remove(self._name(step))

    def _read_note(self) -> bytes:
        return self._bucket.read(fence.NAME)

    def _write_note(self, note: bytes) -> None:
        self._bucket.write(fence.NAME, note)
