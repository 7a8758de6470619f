"""Object storage, through fsspec."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dtf.errors import DtfError, UsageError
from dtf.rundir import without_password
from dtf.store.manifest import NAME


class Bucket:
    """The files under a URL, by their names from there on."""

    def __init__(self, url: str) -> None:
        import fsspec

        self.label = without_password(url)
        try:
            # Not the instance that a data set may use: its listings are cached, and loader workers fork it.
            self._files, root = fsspec.core.url_to_fs(url, skip_instance_cache=True)
        except Exception as error:
            raise UsageError(
                f"{self.label} cannot be opened: {str(error).rstrip('.')}. Check the URL, and install its package for "
                "fsspec: s3fs for s3://, gcsfs for gs://, adlfs for az://."
            ) from None
        self._root = root.rstrip("/")

    def sizes(self, folder: str = "") -> dict[str, int]:
        with self._explained(), suppress(FileNotFoundError):
            found = self._files.find(self._path(folder), detail=True)
            inside = {
                path.lstrip("/").removeprefix(self._root.lstrip("/")).lstrip("/"): it for path, it in found.items()
            }
            return {name: it["size"] for name, it in inside.items() if name and ".." not in name.split("/")}
        return {}

    def modified(self, name: str) -> float | None:
        with suppress(Exception):  # Not every kind of storage knows.
            return float(self._files.modified(self._path(name)).timestamp())
        return None

    def read(self, name: str) -> bytes:
        """Empty if there is no such file."""
        with self._explained(), suppress(FileNotFoundError):
            return bytes(self._files.cat_file(self._path(name)))
        return b""

    def write(self, name: str, data: bytes) -> None:
        with self._explained():
            self._files.pipe_file(self._place_for(name), data)

    def download(self, name: str, path: Path) -> None:
        with self._explained():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._files.get_file(self._path(name), str(path))

    def upload(self, path: Path, name: str) -> None:
        with self._explained():
            self._files.put_file(str(path), self._place_for(name))

    def copy(self, name: str, new_name: str) -> None:
        with self._explained():
            self._files.cp_file(self._path(name), self._place_for(new_name))

    def remove(self, folder: str) -> None:
        """Its manifest first, so that no half is taken for a whole."""
        names = sorted(self.sizes(folder), key=lambda name: not name.endswith(NAME))
        with self._explained():
            for name in names:
                self._files.rm_file(self._path(name))
        with suppress(Exception):  # Few kinds of storage have folders.
            self._files.rmdir(self._path(folder))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")

    def _place_for(self, name: str) -> str:
        if not self._files.async_impl:  # Those that are have no folders, and would make a bucket of a typo.
            self._files.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)
        return self._path(name)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            self._files.invalidate_cache()
            yield
        except Exception as error:  # Each package has exceptions of its own.
            raise DtfError(
                f"{self.label} cannot be used: {str(error).rstrip('.') or type(error).__name__}. Check that its bucket "
                "exists, and that this machine has the credentials and can reach it."
            ) from None
