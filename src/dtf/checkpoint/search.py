"""Finds the state to resume from: the newest whole checkpoint or snapshot, on whichever hosts its files are."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from dtf import rundir
from dtf.checkpoint.destination import Destination
from dtf.checkpoint.format.manifest import NAME, DamagedCheckpoint, Manifest
from dtf.checkpoint.origin import ChosenCheckpoint, Origin
from dtf.checkpoint.shares import volumes
from dtf.checkpoint.shares.located import Located
from dtf.checkpoint.shares.together import on_all_ranks
from dtf.checkpoint.storage.base import name_of
from dtf.checkpoint.storage.object_store import ObjectStore
from dtf.cluster.hosts import list_some
from dtf.errors import DtfError, UsageError
from dtf.log import get_logger
from dtf.rpc import control

_WHAT = "the search for a checkpoint"

log = get_logger()


@dataclass(frozen=True)
class ResumePoint:
    """The checkpoint or snapshot to resume from, as every rank knows it."""

    files: Located
    #: The bytes of its manifest, and the ranks that have found those in their storage.
    text: bytes
    found_by: list[int]
    is_durable: bool
    #: Set if the run starts from it because `resume_from` has chosen it.
    origin: Origin | None = None

    @property
    def step(self) -> int:
        return self.files.manifest.step

    @property
    def state(self) -> Any:
        return self.files.manifest.state


def search(disk: Destination, memory: Destination | None = None) -> ResumePoint | None:
    """On all ranks together: the newest whole checkpoint or snapshot. Damaged checkpoints after it are set aside."""
    job = control.current()

    def list_steps() -> list[Any]:
        on_disk = disk.storage.resumable_steps() if disk.manages else []
        return [on_disk, memory.storage.steps() if memory and memory.manages else []]

    on_disk, in_memory = zip(*on_all_ranks(job, _WHAT, list_steps), strict=True)
    candidates = {(step, True) for steps in on_disk for step in steps}
    candidates |= {(step, False) for steps in in_memory for step in steps}
    damaged: dict[int, str] = {}
    for step, is_durable in sorted(candidates, reverse=True):
        destination = disk if is_durable or not memory else memory
        try:
            found = open_step(destination, step)
        except DamagedCheckpoint as error:
            if is_durable:
                damaged[step] = str(error)
            continue
        on_all_ranks(job, _WHAT, partial(_set_aside, disk, damaged, step))
        return found
    if damaged:
        reasons = "; ".join(f"{name_of(step)}: {reason}" for step, reason in damaged.items())
        raise DtfError(
            f"Every checkpoint in {disk.storage.label} is damaged ({reasons}). Restore one from a copy, start the job "
            "on the hosts that have its files, or move them away to start again."
        )
    return None


def open_step(destination: Destination, step: int, *, verify: bool = True) -> ResumePoint:
    """On all ranks together: the checkpoint of one step. Raises DamagedCheckpoint if there is no whole one."""
    remote, problems = destination.remote, list[str]()
    if remote and destination.manages_local:
        remote.staging.clear()
    for text, found_by in _manifests(destination, step):
        try:
            manifest = Manifest.parse(text, destination.storage.label_of(step))
            if manifest.step != step:
                raise DamagedCheckpoint(f"its manifest is of step {manifest.step}, which has a folder of its own")
            files = Located.find(manifest, destination.volumes, destination.local.folder(step), lists=not remote)
            if verify:
                files.verify(partial(remote.download, step) if remote else None)
            return ResumePoint(files, text, found_by, destination.storage.is_durable)
        except DamagedCheckpoint as error:
            holders = list_some([destination.volumes.hosts[rank] for rank in found_by])
            problems.append(str(error) if 0 in found_by else f"{error}, in the checkpoint on {holders}")
    raise DamagedCheckpoint(next(iter(problems), f"{NAME} is missing"))


def open_chosen(chosen: ChosenCheckpoint, disk: Destination, download_to: Path) -> ResumePoint:
    """On all ranks together: the checkpoint that `resume_from` names. It is durable if it is the run's own."""
    job = control.current()
    text = job.bytes_from_rank_0(_WHAT, chosen.read)
    try:
        manifest = Manifest.parse(text, chosen.label)
        is_own = job.run_on_rank_0(_WHAT, lambda: chosen.is_at(disk.storage.label_of(manifest.step)))
        if rundir.is_url(chosen.place):
            files = Located.find(manifest, disk.volumes, download_to, lists=False)
            files.verify(lambda file: ObjectStore(chosen.place).download(file, download_to / file))
        elif is_own:
            files = Located.find(manifest, disk.volumes, disk.local.folder(manifest.step))
            files.verify()
        else:
            folder = Path(chosen.place)
            files = Located.find(manifest, volumes.of_checkpoint(job, folder, text), folder)
            files.verify()
    except DamagedCheckpoint as error:
        raise UsageError(f"{chosen.label} is damaged: {error}. Resume from another checkpoint.") from None
    return ResumePoint(files, text, [0], is_own, chosen.origin(text, manifest.step))


def _manifests(destination: Destination, step: int) -> Iterator[tuple[bytes, list[int]]]:
    """Each distinct manifest that the hosts have for a step, with the ranks that have it. Rank 0's comes first."""
    job, texts = control.current(), [b""]

    def read() -> str | None:
        texts[0] = destination.storage.read_manifest(step) if destination.manages else b""
        is_there = texts[0] or (destination.manages and step in destination.storage.steps())
        return hashlib.sha256(texts[0]).hexdigest() if is_there else None

    digests = on_all_ranks(job, _WHAT, read)
    for digest in dict.fromkeys(filter(None, digests)):
        ranks = [rank for rank, theirs in enumerate(digests) if theirs == digest]
        own = texts[0] if job.rank == ranks[0] else b""
        yield job.gather_and_broadcast_bytes(_WHAT, None, own, lambda _, sent: (None, b"".join(sent)))[1], ranks


def _set_aside(disk: Destination, damaged: dict[int, str], used: int) -> None:
    present = disk.storage.steps() if damaged and disk.manages else []
    for step, reason in damaged.items():
        aside = f" It is now {disk.storage.set_aside(step, 'damaged')};" if step in present else " dtf is"
        log.warning("%s is damaged: %s.%s using step %d.", disk.storage.label_of(step), reason, aside, used)
