"""The files that earlier keepers of a job have written, which this island never had. It uploads them with its own."""

from collections.abc import Collection
from pathlib import Path

from dtf.pool import transfer
from dtf.pool.connection import Connection
from dtf.pool.trees import hash_of
from dtf.pool.worker.jobdir import Look
from dtf.pool.worker.outbox import Outbox, checkpoints_among


class InheritedFiles:
    def __init__(self, outbox: Outbox) -> None:
        self._folder, self._outbox = outbox.folder / "inherited", outbox
        #: Each with how the outbox's file of that name looked when it came.
        self._files: dict[str, tuple[Path, Look | None]] = {}

    @property
    def files(self) -> dict[str, Path]:
        """With the outbox's. What the job has written here since wins."""
        kept = self._unsurpassed(self._files)
        return self._outbox.files | {
            path: it for path, (it, look) in self._files.items() if path in kept and self._outbox.look(path) == look
        }

    def take(self, connection: Connection, name: str) -> None:
        """From that tree, all that this island has nothing newer for."""
        tree = transfer.get_tree(connection, name)
        wanted = {it for it in self._unsurpassed(tree.paths) if not self._outbox.is_unsent(it)}
        (folder := self._folder / name).mkdir(parents=True, exist_ok=True)
        for bundle in tree.bundles:
            if places := {path: folder / hash_of(path.encode()) for path, _, _ in bundle.files if path in wanted}:
                transfer.download(connection, bundle, source := folder / "bundle", lambda _: None)
                for place in places.values():
                    place.unlink(missing_ok=True)
                transfer.unpack(bundle, source, places.get)
                source.unlink()
                self._files |= {path: (place, self._outbox.look(path)) for path, place in places.items()}

    def _unsurpassed(self, paths: Collection[str]) -> set[str]:
        """Less the checkpoints of runs of which this island has a later one."""
        ours = dict(sorted(checkpoints_among(self._outbox.files).values()))
        return set(paths) - {
            path for path, (run, step) in checkpoints_among(paths).items() if ours.get(run, -1) >= step
        }
