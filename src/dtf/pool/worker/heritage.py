"""The files that earlier keepers of a job have written, which this island never had. It uploads them with its own."""

from pathlib import Path

from dtf.pool import transfer
from dtf.pool.connection import Connection
from dtf.pool.trees import hash_of
from dtf.pool.worker.mirror import Mirror, checkpoints_among


class Heritage:
    def __init__(self, mirror: Mirror) -> None:
        self._folder, self._mirror = mirror.folder / "inherited", mirror
        self._files: dict[str, Path] = {}

    @property
    def files(self) -> dict[str, Path]:
        """With the mirror's. Those that the job has written here win."""
        return self._mirror.files | {path: it for path, it in self._files.items() if not self._mirror.has_written(path)}

    def take(self, connection: Connection, name: str) -> None:
        """From that tree, all but its checkpoints, since this island's are newer."""
        tree = transfer.get_tree(connection, name)
        wanted = {
            it for it in set(tree.paths) - checkpoints_among(tree.paths).keys() if not self._mirror.has_written(it)
        }
        (folder := self._folder / name).mkdir(parents=True, exist_ok=True)
        for bundle in tree.bundles:
            if places := {path: folder / hash_of(path.encode()) for path, _, _ in bundle.files if path in wanted}:
                transfer.download(connection, bundle, source := folder / "bundle", lambda _: None)
                for place in places.values():
                    place.unlink(missing_ok=True)
                transfer.unpack(bundle, source, places.get)
                source.unlink()
                self._files |= places
