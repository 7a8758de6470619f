"""A snapshot of the files that a job has written, from which they are uploaded."""

import re
import time
from collections.abc import Collection
from pathlib import Path
from posixpath import basename, dirname

from dtf.checkpoint.format.manifest import NAME as MANIFEST
from dtf.pool.trees import hash_of
from dtf.pool.worker.jobdir import Changed, FileStamp, JobDirectory

#: A file that changed this lately may be half written: in a running job, and in one that was cut short.
_SETTLE_S, _CUT_S = 2.0, 10.0
#: A file that has been changing for this long is no checkpoint on its way, and holds up nothing else.
_RESTLESS_S = 120.0
#: What a job writes earlier than this, it may write at every start.
_START_S = 60.0
_LOGS_EVERY_S = 60.0
_STEP = re.compile(r"((?:.*/)?checkpoints)/step-(\d{8,})/[^/]+")
#: These only grow, so any beginning of one is of use.
_LOG = re.compile(r".*(\.(log|out|err|jsonl|columns|wandb|csv|tsv)|\.tfevents\.[^/]*|log[^/]*\.txt)")

Files = dict[str, FileStamp]


class Outbox:
    """Keeps a copy of the job's files that holds still. A half-written file never replaces a complete one in it."""

    def __init__(
        self, job: Path, folder: Path, *, data: Collection[str], restored: Collection[str], has_shares: bool = False
    ) -> None:
        """Make it before the job runs. The files then in `job` do not count as output, unless they were `restored`.

        With `has_shares`, other machines have files of its checkpoints too.
        """
        self._has_shares = has_shares
        self._job, self.folder = JobDirectory(job, data), folder
        folder.mkdir()
        found = self._job.scan().files
        self._given = {path: stamp for path, stamp in found.items() if path not in restored}
        self._copied: Files = {}
        self._copy_all({path: stamp for path, stamp in found.items() if path in restored}, is_over=False)
        self._on_server, self._began, self._sent_at = dict(self._copied), time.time(), time.time()
        self._changing_since: dict[str, float] = {}
        #: What the last upload has to do without.
        self.left_out: list[str] = []

    @property
    def files(self) -> dict[str, Path]:
        """The copies, by their paths in the job's directory."""
        return {path: self._copy_of(path) for path in self._copied}

    @property
    def has_progress(self) -> bool:
        """Whether the job has got further than what the server has."""
        fresh = {path: stamp for path, stamp in self._copied.items() if stamp != self._on_server.get(path)}
        late = [path for path, stamp in fresh.items() if stamp.changed_ns / 1e9 > self._began + _START_S]
        return not all(map(_LOG.fullmatch, late)) or bool(checkpoints_among(fresh))

    def stamp(self, path: str) -> FileStamp | None:
        """The stamp that the file had when it was copied, or None if there is no copy."""
        return self._copied.get(path)

    def is_unsent(self, path: str) -> bool:
        """Whether the copy of that file differs from the last upload."""
        return self._copied.get(path) not in (None, self._on_server.get(path))

    def note_upload(self) -> None:
        """Record that the server now has the present copies."""
        self._on_server, self._sent_at = dict(self._copied), time.time()

    def refresh(self) -> bool:
        """Update the copies while the job runs. Returns whether they are consistent, and worth an upload."""
        scan, now = self._job.scan(), time.time()
        wanted = self._choose(scan.files, every_checkpoint=False, settled_at=now if self._has_shares else None)
        recent = self._recent(wanted, now, _SETTLE_S)
        self._changing_since = {path: self._changing_since.get(path, now) for path in recent}
        arriving = {path for path in recent if now - self._changing_since[path] < _RESTLESS_S}
        torn = {path for path in recent if not self._job.is_whole(path)}
        ready = self._without(wanted, torn, arriving)
        changed = [path for path, stamp in ready.items() if stamp != self._on_server.get(path)]
        if not changed or (all(map(_LOG.fullmatch, changed)) and now - self._sent_at < _LOGS_EVERY_S):
            return False
        self._drop_all_but(wanted, only_checkpoints=bool(arriving - ready.keys()))
        # A scan that crosses the change from one checkpoint to the next can miss both.
        before, after = ({run for run, _ in checkpoints_among(files).values()} for files in (self._on_server, ready))
        return not self._copy_all(ready, is_over=False) and before & scan.folders <= after

    def finish(self, *, cut_at: float | None, every_checkpoint: bool) -> None:
        """Update the copies once the job has ended. `cut_at` is when it was stopped, or None if it finished.

        Only the last checkpoint of each run is kept, unless `every_checkpoint`.
        """
        # A job that goes on elsewhere must not find a file where it had made a link.
        scan = self._job.scan(copies_links=every_checkpoint)
        wanted = self._choose(scan.files, every_checkpoint=every_checkpoint)
        recent = self._recent(wanted, cut_at, _CUT_S) if cut_at else set()
        torn = {path for path in recent if self._is_torn(path, wanted[path])}
        ready = self._without(wanted, torn, torn)
        self._drop_all_but(wanted, only_checkpoints=bool(torn))
        self.left_out = [*sorted(wanted.keys() - ready.keys()), *self._copy_all(ready, is_over=True), *scan.others]

    def _choose(self, found: Files, *, every_checkpoint: bool, settled_at: float | None = None) -> Files:
        own = {path: stamp for path, stamp in found.items() if stamp != self._given.get(path)}
        steps = {} if every_checkpoint else checkpoints_among(own)
        finished = {step: own[path] for path, step in steps.items() if basename(path) == MANIFEST}
        last = dict(sorted(self._settled(finished, settled_at) if settled_at else finished)).items()
        return {path: stamp for path, stamp in own.items() if path not in steps or steps[path] in last}

    def _settled(self, manifests: dict[tuple[str, int], FileStamp], now: float) -> list[tuple[str, int]]:
        """The checkpoints that have lasted a while, and so will likely last until the other machines have linked them.

        However often a run saves, `PoolStorage` leaves it one. None is older than the server's, but after a rollback.
        """
        newest, sent = dict(sorted(manifests)), dict(sorted(checkpoints_among(self._on_server).values()))
        return [
            (run, step)
            for (run, step), stamp in manifests.items()
            if abs(now - stamp.changed_ns / 1e9) >= _SETTLE_S and step >= min(newest[run], sent.get(run, 0))
        ]

    def _recent(self, files: Files, at: float, within_s: float) -> set[str]:
        changed = [path for path, stamp in files.items() if stamp != self._copied.get(path)]
        late = {path for path in changed if abs(at - files[path].changed_ns / 1e9) < within_s}
        return {path for path in late - checkpoints_among(files).keys() if not _LOG.fullmatch(path)}

    def _is_torn(self, path: str, stamp: FileStamp) -> bool:
        if (is_whole := self._job.is_whole(path)) is not None:
            return not is_whole
        return path in self._copied and stamp.size < 0.9 * self._copied[path].size

    def _without(self, files: Files, torn: set[str], arriving: set[str]) -> Files:
        """`files`, less the `torn` ones. A new folder such as checkpoint-500 is taken whole or not at all."""
        half = {folder for folder in map(dirname, arriving) if folder[-1:].isdigit()} - {*map(dirname, self._copied)}
        partial = {path for path in files if dirname(path) in half and not _LOG.fullmatch(path)}
        return {path: stamp for path, stamp in files.items() if path not in torn and path not in partial}

    def _drop_all_but(self, wanted: Files, *, only_checkpoints: bool) -> None:
        """Drop the copies of deleted files, or only those of checkpoints while a replacement may be half written."""
        gone = self._copied.keys() - wanted.keys()
        for path in filter(_STEP.fullmatch, gone) if only_checkpoints else gone:
            self._copy_of(path).unlink()
            del self._copied[path]

    def _copy_all(self, files: Files, *, is_over: bool) -> list[str]:
        """Copy the `files` that have changed. Returns those that could not be copied."""
        new, missed, immutable = self.folder / "new", [], checkpoints_among(files)
        # A checkpoint is deleted manifest first, so it is whole if that could be taken last. Logs come after that, so
        # that the metrics reach at least as far.
        for path in sorted(files, key=lambda name: (bool(_LOG.fullmatch(name)), basename(name) == MANIFEST)):
            if files[path] != self._copied.get(path):
                new.unlink(missing_ok=True)
                try:
                    if not ((is_over or path in immutable) and self._job.link(path, new)):
                        self._job.copy(path, new, None if _LOG.fullmatch(path) else files[path])
                except Changed:
                    missed.append(path)
                    continue
                new.replace(self._copy_of(path))
                self._copied[path] = files[path]
        return missed

    def _copy_of(self, path: str) -> Path:
        return self.folder / hash_of(path.encode())


def checkpoints_among(paths: Collection[str]) -> dict[str, tuple[str, int]]:
    """The files of dtf's own checkpoints, each with its run's checkpoints/ folder and its step."""
    steps = {path: (match[1], int(match[2])) for path in paths if (match := _STEP.fullmatch(path))}
    ours = {run for path, (run, _) in steps.items() if basename(path) == MANIFEST}
    return {path: step for path, step in steps.items() if step[0] in ours}
