"""Finds out which ranks see the same folder. Each distinct folder is a *volume*.

On a shared file system all ranks have one volume. Without one, each host has its own.
"""

import hashlib
import os
import secrets
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from dtf.checkpoint.format.manifest import NAME
from dtf.rpc.control import Control

_PROBE = ".probe-"
_WHAT = "the search for shared folders"


@dataclass(frozen=True)
class Volumes:
    """Which volume each rank has. A volume goes by the number of its first rank, which manages it."""

    #: By rank. None for a rank that can store nothing.
    of_rank: Sequence[int | None]
    #: Each rank's host.
    hosts: Sequence[str]

    @staticmethod
    def by_label(labels: Sequence[object], hosts: Sequence[str]) -> "Volumes":
        """Ranks with equal labels have one volume, and those with None have none."""
        first: dict[object, int] = {}
        volumes = [None if label is None else first.setdefault(label, rank) for rank, label in enumerate(labels)]
        return Volumes(volumes, hosts)

    @cached_property
    def members(self) -> dict[int, list[int]]:
        """The ranks of each volume."""
        members: dict[int, list[int]] = {}
        for rank, volume in enumerate(self.of_rank):
            if volume is not None:
                members.setdefault(volume, []).append(rank)
        return members

    def only_first(self) -> "Volumes":
        """The same, but only rank 0's volume stores anything."""
        return Volumes([0 if volume == 0 else None for volume in self.of_rank], self.hosts)

    def partner(self, volume: int, among: Sequence[int]) -> int | None:
        """The volume that keeps the second copy of a file on `volume`. `among` are the candidates, with `volume`.

        It lies half way round the job, since neighbouring hosts tend to fail or leave together.
        """
        start = among.index(volume) + len(among) // 2
        others = [other for other in (*among[start % len(among) :], *among[: start % len(among)]) if other != volume]
        elsewhere = (other for other in others if self.hosts[other] != self.hosts[volume])
        return next(elsewhere, others[0] if others else None)

    def member(self, volume: int, turn: int) -> int:
        """One of a volume's ranks. Successive turns give successive ranks."""
        ranks = self.members[volume]
        return ranks[turn % len(ranks)]


def probe(job: Control, folders: Sequence[Path | None]) -> list[Volumes]:
    """On all ranks together: the volumes of each folder. Each rank leaves an empty file, and looks for the others'."""
    token, writable = secrets.token_hex(8), set[Path]()
    for folder in filter(None, folders) if job.size > 1 else ():
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{_PROBE}{token}").touch()
            writable.add(folder)
    tokens, hosts = zip(*job.gather_and_broadcast(_WHAT, [token, socket.gethostname()]), strict=True)

    def first_seen(folder: Path | None) -> int | None:
        if folder is None:
            return None
        if job.rank != 0 and folder not in writable:  # It may well see the others' files, as on a read-only mount.
            return None
        # By name, since a network file system may answer a listing from its cache.
        seen = (rank for rank, theirs in enumerate(tokens) if os.path.exists(folder / f"{_PROBE}{theirs}"))  # noqa: PTH110
        return next(seen, 0 if job.rank == 0 else None)

    labels = job.gather_and_broadcast(_WHAT, [first_seen(folder) for folder in folders])
    found = [Volumes.by_label(of_folder, hosts) for of_folder in zip(*labels, strict=True)]
    for folder in filter(None, folders):
        with suppress(OSError):
            (folder / f"{_PROBE}{token}").unlink()
    return found


def of_checkpoint(job: Control, folder: Path, manifest_text: bytes) -> Volumes:
    """On all ranks together: the volumes of a checkpoint that is only read. They are told apart by their files."""
    label = None
    with suppress(OSError):
        if (folder / NAME).read_bytes() == manifest_text:
            with os.scandir(folder) as entries:
                files = sorted((entry.name, entry.inode()) for entry in entries)
            label = hashlib.sha256(repr([files, (folder / NAME).stat().st_mtime_ns]).encode()).hexdigest()
    labels, hosts = zip(*job.gather_and_broadcast(_WHAT, [label, socket.gethostname()]), strict=True)
    return Volumes.by_label(labels, hosts)
