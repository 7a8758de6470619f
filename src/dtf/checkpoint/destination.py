"""A place for checkpoints, as all ranks of a job see it together."""

from dataclasses import dataclass

from dtf.checkpoint.shares.volumes import Volumes
from dtf.checkpoint.storage.base import CheckpointStorage
from dtf.checkpoint.storage.local import LocalStorage
from dtf.checkpoint.storage.remote import RemoteStorage


@dataclass(frozen=True)
class Destination:
    """One rank's storage, and which ranks have the same local folder."""

    storage: CheckpointStorage
    volumes: Volumes
    rank: int

    @property
    def remote(self) -> RemoteStorage | None:
        """The storage, if it is object storage."""
        return self.storage if isinstance(self.storage, RemoteStorage) else None

    @property
    def local(self) -> LocalStorage:
        """The folder in which this rank writes and reads files."""
        if self.remote:
            return self.remote.staging
        assert isinstance(self.storage, LocalStorage)
        return self.storage

    @property
    def manages_local(self) -> bool:
        """Whether this rank is the one that makes, commits and deletes the folders of its volume."""
        return self.volumes.of_rank[self.rank] == self.rank

    @property
    def manages(self) -> bool:
        """Whether this rank is one that lists and changes the checkpoints in `storage`."""
        return self.rank == 0 if self.remote else self.manages_local

    @property
    def is_spread(self) -> bool:
        """Whether each host keeps only some files of a checkpoint."""
        return len(self.volumes.members) > 1 and not self.remote
