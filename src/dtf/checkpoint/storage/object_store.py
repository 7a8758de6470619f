"""Object storage, through fsspec."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from dtf.errors import DtfError, UsageError
from dtf.launch.recovery import reports
from dtf.rundir import without_password


class ObjectStore:
    """The files under a URL, by their paths relative to it. Every failure is raised as a DtfError."""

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
        self._has_conditions = True
        # A launcher that is stopping the job would else kill it in the middle of a long upload.
        self._progress = fsspec.Callback(hooks={"save": lambda *_: reports.note_save_progress()})

    def sizes(self, folder: str = "") -> dict[str, int]:
        """The size of each file below `folder`, without the empty objects by which some tools mark a folder."""
        with self._explained(), suppress(FileNotFoundError):
            found = self._files.find(self._path(folder), detail=True)
            root = self._root.lstrip("/")
            sizes = {path.lstrip("/").removeprefix(root).lstrip("/"): info["size"] for path, info in found.items()}
            folders = {folder.rstrip("/"), *(str(parent) for name in sizes for parent in PurePosixPath(name).parents)}
            return {
                name: size
                for name, size in sizes.items()
                if name not in folders and not name.endswith(("/", "_$folder$")) and ".." not in name.split("/")
            }
        return {}

    def names(self, folder: str = "") -> list[str]:
        """The files and folders directly in `folder`."""
        with self._explained(), suppress(FileNotFoundError):
            return [PurePosixPath(path).name for path in self._files.ls(self._path(folder), detail=False)]
        return []

    def modified(self, name: str) -> float | None:
        """When a file was written, in seconds since 1970; None if the store does not tell."""
        with suppress(Exception):  # Not every kind of storage knows.
            return float(self._files.modified(self._path(name)).timestamp())
        return None

    def read(self, name: str) -> bytes:
        """A file's bytes; empty if there is no such file."""
        with self._explained(), suppress(FileNotFoundError):
            return bytes(self._files.cat_file(self._path(name)))
        return b""

    def write(self, name: str, data: bytes) -> None:
        """Create or replace a file with these bytes."""
        with self._explained():
            self._files.pipe_file(self._place_for(name), data)

    def create(self, name: str, source: bytes | Path) -> bool:
        """Write a file unless it exists, as one step (S3's If-None-Match). Returns whether it was written."""
        with self._explained():
            mode = "create" if self._has_conditions else "overwrite"
            try:
                if isinstance(source, bytes):
                    self._files.pipe_file(self._place_for(name), source, mode=mode)
                else:
                    self._files.put_file(str(source), self._place_for(name), callback=self._progress, mode=mode)
                return True
            except Exception as error:  # Each server has an error of its own for a failed condition.
                if self._files.exists(self._path(name)):
                    return False
                if not (self._has_conditions and isinstance(error, OSError) and error.errno == errno.ENOSYS):
                    raise
        self._has_conditions = False  # Some servers that follow S3 answer "NotImplemented".
        return self.create(name, source)

    def download(self, name: str, path: Path) -> bool:
        """Copy a file to a local path. Returns whether there is such a file."""
        with self._explained(), suppress(FileNotFoundError):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._files.get_file(self._path(name), str(path))
            return True
        return False

    def upload(self, path: Path, name: str) -> None:
        """Create or replace a file with a local one."""
        with self._explained():
            self._files.put_file(str(path), self._place_for(name), callback=self._progress)

    def copy(self, name: str, new_name: str) -> None:
        """Copy a file within the store."""
        with self._explained():
            self._files.cp_file(self._path(name), self._place_for(new_name))

    def delete(self, name: str) -> None:
        """Delete a file, if it exists."""
        with self._explained(), suppress(FileNotFoundError):
            self._files.rm_file(self._path(name))

    def remove_if_empty(self, folder: str) -> None:
        """Remove a folder that holds no files, in a store that has folders."""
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
