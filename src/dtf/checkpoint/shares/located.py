"""A finished checkpoint whose files have been found and verified, on whichever hosts they are."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from dtf.checkpoint.format import slices, tensors
from dtf.checkpoint.format.index import Index, Slice
from dtf.checkpoint.format.manifest import MISSING, NAME, DamagedCheckpoint, Manifest
from dtf.checkpoint.format.shard_spec import Box, ShardSpec
from dtf.checkpoint.format.slices import Bytes
from dtf.checkpoint.shares import transport
from dtf.checkpoint.shares.together import in_threads, on_all_ranks
from dtf.checkpoint.shares.volumes import Volumes
from dtf.cluster.hosts import list_some
from dtf.errors import DtfError
from dtf.launch.recovery import reports
from dtf.rpc import control
from dtf.rpc.connection import allow_connections

_SEARCH, _LOADING, _COPYING = "the search for a checkpoint", "the loading of a checkpoint", "the copying of shares"
#: A rank copies so many files between two collectives. All of a large job's files would outlast the others' timeout.
_FILES_AT_ONCE = 4

#: A stored block, the array that it goes into, and its place there.
_Read = tuple[Slice, Bytes, Box]


@dataclass
class Located:
    """All ranks have one, and call its methods together. `folder` is the checkpoint's on this rank's volume."""

    manifest: Manifest
    volumes: Volumes
    folder: Path
    #: By file, the volumes that have it as far as is known, and those of them on which it has been verified.
    present: dict[str, list[int]]
    verified: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    #: By file, what is wrong with each copy that cannot be used.
    problems: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    index: Index = field(default_factory=lambda: Index([], {}))

    @staticmethod
    def find(manifest: Manifest, volumes: Volumes, folder: Path, *, lists: bool = True) -> "Located":
        """Have each volume say which files it has. Without `lists`, any volume can download any file."""
        job, present = control.current(), {file: [] if lists else [*volumes.members] for file in manifest.shards}
        located = Located(manifest, volumes, folder, present)
        if manifest.index:
            located.index = Index.from_json(manifest.index)

        def look() -> dict[str, str | None]:
            with suppress(OSError, DtfError):
                if len(volumes.members) > 1 and Manifest.parse((folder / NAME).read_bytes(), folder) != manifest:
                    return {}  # That is another checkpoint of the same step.
            found = {file: manifest.problem_with(folder, file, verify=False) for file in manifest.shards}
            return {file: problem for file, problem in found.items() if problem != MISSING}

        is_first = volumes.of_rank[job.rank] == job.rank
        for volume, found in enumerate(on_all_ranks(job, _SEARCH, lambda: look() if is_first and lists else {})):
            for file, problem in found.items():
                located.present[file].append(volume)
                if problem:
                    located._note_problem(file, volume, problem)
        return located

    def verify(self, download: Callable[[str], bool] | None = None) -> None:
        """Check one copy of each file, or raise DamagedCheckpoint. A rank checks the files that it has written.

        `download` first fetches a file into `folder`, and returns whether there is one.
        """
        self._require_all(self.present)
        listings: dict[str, Any] = {}
        checkers = {file: self._first_checkers(number, file) for number, file in enumerate(self.present)}
        if download:
            checkers = {file: ranks[:1] for file, ranks in checkers.items()}
        self._check(checkers, listings, download)
        failed = [file for file in self.present if not self.verified[file]]
        if download:  # Another host may lack the credentials.
            self.problems = defaultdict(list, {file: self.problems[file] for file in failed if checkers[file] == [0]})
            self._check({file: [0] for file in failed if checkers[file] != [0]}, listings, download)
        else:
            self._check({file: list(self.present[file]) for file in failed}, listings, download)
        self._require_all(self.verified)
        if not self.manifest.index:
            self.index = Index.of_whole_tensors({file: tensors.headers_from(listings[file]) for file in self.present})

    def read(self, wanted: Iterable[tuple[str, ShardSpec, Bytes]]) -> None:
        """Fill each array with that piece of that tensor. Only what this rank's volume lacks crosses the network."""
        job = control.current()
        own = self.volumes.of_rank[job.rank]
        local: defaultdict[str, list[_Read]] = defaultdict(list)
        remote: defaultdict[int, list[_Read]] = defaultdict(list)
        for name, spec, array in wanted:
            for block, box in self.index.slices(name, spec, self.manifest.shards):
                if own in (keepers := self.verified[block.file]):
                    local[block.file].append((block, array, box))
                else:
                    remote[keepers[(own or job.rank) % len(keepers)]].append((block, array, box))

        def read_here(file: str, reads: list[_Read]) -> None:
            with (self.folder / file).open("rb") as stream:
                for block, array, box in reads:
                    slices.fill(array, box, partial(slices.read, stream, block))
                    reports.heartbeat.note_progress()

        def fetch(volume: int, reads: list[_Read]) -> None:
            request = {"slices": [block for block, _, _ in reads]}
            with closing(transport.Download(addresses[volume], self.volumes.hosts[volume], request)) as download:
                for _, array, box in reads:
                    slices.fill(array, box, download.read_into)

        # Each rank begins with another volume, so that they do not all ask the same one at once.
        order = sorted(remote, key=lambda volume: (volume - job.rank) % job.size)
        actions = [partial(fetch, volume, remote[volume]) for volume in order]
        actions += [partial(read_here, file, reads) for file, reads in local.items()]
        with self._serving(_LOADING, order) as addresses:
            on_all_ranks(job, _LOADING, partial(in_threads, actions))

    def copy(self, targets: Mapping[str, int]) -> None:
        """Copy each of these files to that volume, whose folder must exist. Its ranks share the work."""
        job = control.current()
        by_rank: defaultdict[int, list[str]] = defaultdict(list)
        for turn, (file, volume) in enumerate(targets.items()):
            by_rank[self.volumes.member(volume, turn)].append(file)
        mine = by_rank[job.rank]

        def fetch(file: str) -> None:
            shard = self.manifest.shards[file]
            for volume in dict.fromkeys([*self.verified[file], *self.present[file]]):
                with closing(transport.Download(addresses[volume], self.volumes.hosts[volume], {"file": file})) as got:
                    if tensors.write_pieces(self.folder / file, transport.in_chunks(got.chunks(shard.bytes))) == shard:
                        return
                (self.folder / file).unlink()
            hosts = list_some([self.volumes.hosts[volume] for volume in self.present[file]])
            raise DtfError(f"{file} does not match its checksum on {hosts}." if hosts else f"{self._lack_of(file)}.")

        with self._serving(_COPYING, [volume for file in mine for volume in self.present[file]]) as addresses:
            for start in range(0, max(map(len, by_rank.values())), _FILES_AT_ONCE):
                fetches = [partial(fetch, file) for file in mine[start : start + _FILES_AT_ONCE]]
                on_all_ranks(job, _COPYING, partial(in_threads, fetches))

    def _first_checkers(self, number: int, file: str) -> list[int]:
        """On the same layout these ranks need the file, which is then in their hosts' caches."""
        size, volume_of = len(self.volumes.of_rank), self.volumes.of_rank
        writers = [rank % size for rank in (self.index.files[file].ranks if self.manifest.index else [number])]
        by_volume = {volume_of[rank]: rank for rank in writers if volume_of[rank] in self.present[file]}
        return list(by_volume.values()) or [self.volumes.member(self.present[file][0], number)]

    def _check(
        self, checkers: Mapping[str, list[int]], listings: dict[str, Any], download: Callable[[str], bool] | None
    ) -> None:
        job, found = control.current(), dict[str, Any]()
        # With no other copy to turn to, a file that cannot be read must not pass for a damaged one.
        is_last_resort = job.rank == 0 if download else len(self.volumes.members) == 1

        def check(file: str) -> None:
            try:
                if download and not (Path(file).name == file and download(file)):
                    problem: str | None = MISSING
                else:
                    problem = self.manifest.problem_with(self.folder, file, verify=True)
            except (DtfError, OSError) as error:
                if is_last_resort:
                    raise
                problem = f"cannot be read ({error})"
            found[file] = [problem, None if problem or self.manifest.index else tensors.headers_in(self.folder / file)]
            reports.heartbeat.note_progress()

        def check_all() -> dict[str, Any]:
            in_threads([partial(check, file) for file, ranks in checkers.items() if job.rank in ranks])
            return found

        for volume, results in zip(
            self.volumes.of_rank, on_all_ranks(job, _SEARCH, check_all) if checkers else (), strict=False
        ):
            for file, (problem, listing) in results.items():
                assert volume is not None
                if problem:
                    self._note_problem(file, volume, problem)
                else:
                    self.verified[file].append(volume)
                    listings[file] = listing

    def _note_problem(self, file: str, volume: int, problem: str) -> None:
        if volume in self.present[file]:
            self.present[file].remove(volume)
        where = f" on {self.volumes.hosts[volume]}" if len(self.volumes.members) > 1 else ""
        self.problems[file].append(f"{file} {problem}{where}")

    def _require_all(self, copies: Mapping[str, Sequence[int]]) -> None:
        if file := next((file for file in self.manifest.shards if not copies[file]), None):
            raise DamagedCheckpoint(self._lack_of(file))

    def _lack_of(self, file: str) -> str:
        hosts = self.index.files[file].hosts if self.manifest.index else []
        kept = f" (it was kept on {list_some(hosts)})" if hosts else ""
        return f"{', and '.join(self.problems[file]) or f'{file} {MISSING}'}{kept}"

    @contextmanager
    def _serving(self, what: str, needed: Sequence[int]) -> Iterator[list[transport.Address]]:
        """Have the first rank of each volume that any rank `needed` serve its files. Yields the addresses by rank."""
        job = control.current()
        if set(self.volumes.of_rank) == {0}:
            yield []
            return
        asked = job.reduce_and_broadcast(what, list(set(needed)), lambda sent: list(set().union(*sent)), list)
        if job.rank in asked:  # If one host has the whole checkpoint, every rank has a socket and a file open there.
            allow_connections(2 * job.size)
        with ExitStack() as stack:
            serve = partial(stack.enter_context, transport.serving(self._answer))
            yield on_all_ranks(job, what, lambda: serve() if job.rank in asked else None)

    def _answer(self, request: Mapping[str, Any]) -> Iterator[Any]:
        paths = {file: self.folder / file for file in self.manifest.shards}
        if "file" in request:
            yield from transport.chunks_of(paths[request["file"]])
        for file, offset, shape, item_bytes, runs in request.get("slices", ()):
            with paths[file].open("rb") as stream:
                yield from slices.in_batches(stream, Slice(file, offset, shape, item_bytes, tuple(map(tuple, runs))))
