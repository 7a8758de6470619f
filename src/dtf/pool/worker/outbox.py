"""A still copy of the files that a job has written, from which they are uploaded. No half takes a whole's place."""

import re
import time
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from posixpath import basename, dirname

from dtf.pool.trees import BLOB_BYTES, MOST_FILES, hash_of
from dtf.pool.worker.jobdir import Changed, JobDirectory, Look
from dtf.store.manifest import NAME as MANIFEST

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

Files = dict[str, Look]


class Outbox:
    def __init__(self, job: Path, folder: Path, *, data: Collection[str], restored: Collection[str]) -> None:
        """Made before the job runs. What is in `job` is then not its own work, unless it was `restored`."""
        self._job, self.folder = JobDirectory(job, data), folder
        folder.mkdir()
        found = self._job.scan().files
        self._given = {path: look for path, look in found.items() if path not in restored}
        self._copied: Files = {}
        self._take_all({path: look for path, look in found.items() if path in restored}, is_over=False)
        self._on_server, self._began, self._sent_at = dict(self._copied), time.time(), time.time()
        self._changing_since: dict[str, float] = {}
        #: What the last upload has to do without.
        self.left_out: list[str] = []

    @property
    def files(self) -> dict[str, Path]:
        return {path: self._copy_of(path) for path in self._copied}

    @property
    def has_progress(self) -> bool:
        """Whether the job has got further than what the server has."""
        fresh = {path: look for path, look in self._copied.items() if look != self._on_server.get(path)}
        is_late = (
            look.changed_ns / 1e9 > self._began + _START_S and not _LOG.fullmatch(it) for it, look in fresh.items()
        )
        return any(is_late) or bool(checkpoints_among(fresh))

    def look(self, path: str) -> Look | None:
        return self._copied.get(path)

    def is_unsent(self, path: str) -> bool:
        return self._copied.get(path) not in (None, self._on_server.get(path))

    def note_upload(self) -> None:
        self._on_server, self._sent_at = dict(self._copied), time.time()

    def refresh(self) -> bool:
        """While the job runs. Returns whether the copy is sound, and worth an upload."""
        scan, now = self._job.scan(), time.time()
        wanted = self._choose(scan.files, every_checkpoint=False)
        recent = self._recent(wanted, now, _SETTLE_S)
        self._changing_since = {path: self._changing_since.get(path, now) for path in recent}
        arriving = {path for path in recent if now - self._changing_since[path] < _RESTLESS_S}
        torn = {path for path in recent if not self._job.is_whole(path)}
        ready = self._without(wanted, torn, arriving)
        news = [path for path, look in ready.items() if look != self._on_server.get(path)]
        if not news or (all(map(_LOG.fullmatch, news)) and now - self._sent_at < _LOGS_EVERY_S):
            return False
        self._drop_all_but(wanted, only_checkpoints=bool(arriving - ready.keys()))
        # A scan that crosses the change from one checkpoint to the next can miss both.
        before, after = ({run for run, _ in checkpoints_among(it).values()} for it in (self._on_server, ready))
        return not self._take_all(ready, is_over=False) and before & scan.folders <= after

    def finish(self, *, cut_at: float | None, every_checkpoint: bool) -> None:
        """Once the job has ended: by itself, or else `cut_at` that time."""
        scan = self._job.scan()
        wanted = self._choose(scan.files, every_checkpoint=every_checkpoint)
        torn = (
            {path for path in self._recent(wanted, cut_at, _CUT_S) if self._is_torn(path, wanted[path])}
            if cut_at
            else set()
        )
        ready = self._without(wanted, torn, torn)
        self._drop_all_but(wanted, only_checkpoints=bool(torn))
        self.left_out += [*sorted(wanted.keys() - ready.keys()), *self._take_all(ready, is_over=True), *scan.others]

    def _choose(self, found: Files, *, every_checkpoint: bool) -> Files:
        """Where there are too many for a tree, those in the fullest folders are left out."""
        own = {path: look for path, look in found.items() if look != self._given.get(path)}
        steps = {} if every_checkpoint else checkpoints_among(own)
        last = dict(sorted(step for path, step in steps.items() if basename(path) == MANIFEST)).items()
        own = {path: look for path, look in own.items() if path not in steps or steps[path] in last}
        siblings, kept, room, self.left_out = Counter(map(dirname, own)), Files(), BLOB_BYTES * 0.7, []
        for path in sorted(own, key=lambda it: (siblings[dirname(it)], it)):
            if len(kept) < MOST_FILES and (room := room - len(path.encode()) - 24) > 0:
                kept[path] = own[path]
            else:
                self.left_out.append(path)
        return kept

    def _recent(self, files: Files, at: float, within_s: float) -> set[str]:
        late = {
            it
            for it, look in files.items()
            if look != self._copied.get(it) and abs(at - look.changed_ns / 1e9) < within_s
        }
        return {path for path in late - checkpoints_among(files).keys() if not _LOG.fullmatch(path)}

    def _is_torn(self, path: str, look: Look) -> bool:
        if (is_whole := self._job.is_whole(path)) is not None:
            return not is_whole
        return path in self._copied and look.size < 0.9 * self._copied[path].size

    def _without(self, files: Files, torn: set[str], arriving: set[str]) -> Files:
        """A new folder such as checkpoint-500 goes whole or not at all."""
        half = {it for it in map(dirname, arriving) if it[-1:].isdigit()} - {*map(dirname, self._copied)}
        return {
            it: look for it, look in files.items() if it not in torn and (dirname(it) not in half or _LOG.fullmatch(it))
        }

    def _drop_all_but(self, wanted: Files, *, only_checkpoints: bool) -> None:
        """Where a file is half written, it may have been meant to take the place of one that is gone."""
        gone = self._copied.keys() - wanted.keys()
        for path in filter(_STEP.fullmatch, gone) if only_checkpoints else gone:
            self._copy_of(path).unlink()
            del self._copied[path]

    def _take_all(self, files: Files, *, is_over: bool) -> list[str]:
        """Returns those that it could not."""
        new, missed, immutable = self.folder / "new", [], checkpoints_among(files)
        # A checkpoint is deleted manifest first, so it is whole if that could be taken last. Logs come after that, so
        # that the metrics reach at least as far.
        for path in sorted(files, key=lambda it: (bool(_LOG.fullmatch(it)), basename(it) == MANIFEST)):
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
    """The files of dtf's own checkpoints, each with its run's folder of them and its step."""
    steps = {path: (match[1], int(match[2])) for path in paths if (match := _STEP.fullmatch(path))}
    ours = {run for path, (run, _) in steps.items() if basename(path) == MANIFEST}
    return {path: step for path, step in steps.items() if step[0] in ours}
