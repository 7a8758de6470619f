"""Copies of a finished checkpoint's files, on hosts that share no file system.

No function raises if the copy of a share fails, since the checkpoint is whole on the hosts together.
"""

import shutil
from contextlib import suppress
from functools import partial

from dtf.checkpoint.destination import Destination
from dtf.checkpoint.search import ResumePoint, open_step
from dtf.checkpoint.shares.located import Located
from dtf.checkpoint.shares.together import on_all_ranks
from dtf.cluster.hosts import list_some
from dtf.errors import DiskFull, DtfError
from dtf.log import get_logger
from dtf.rpc import control

_WHAT = "the copying of shares"

log = get_logger()


def restore_second_copies(destination: Destination, found: ResumePoint) -> bool:
    """On all ranks together: give every volume the manifest, and every file two volumes. Returns if any lacked one."""
    files, volumes, label = found.files, destination.volumes, destination.storage.label_of(found.step)
    for problem in (problem for problems in files.problems.values() for problem in problems):
        log.warning("In %s, %s. Another host's copy is used.", label, problem)
    lacking = [volume for volume in volumes.members if volume not in found.found_by]
    targets = {file: _second_volume(files, file) for file, present in files.present.items() if len(present) == 1}
    if not lacking and not targets:
        return False
    if targets:
        log.info("%d file(s) of %s have only one copy left, and get a second.", len(targets), label)
    try:
        _copy(destination, found, targets)
    except DtfError as error:
        log.warning("%s may not survive the loss of another host. %s", label, error)
    return True


def restore_manifests(destination: Destination, found: ResumePoint) -> None:
    """On all ranks together: give every volume the manifest. One may lack it after a kill in the middle of a commit."""
    _copy(destination, found, {})


def _second_volume(files: Located, file: str) -> int:
    """That of a rank which would write the file, since it will read it too; or else the first copy's partner."""
    volumes, (first,) = files.volumes, files.present[file]
    writers = (volumes.of_rank[rank % len(volumes.of_rank)] for rank in files.index.files[file].ranks)
    choices = (*writers, volumes.partner(first, list(volumes.members)))
    return next(volume for volume in choices if volume is not None and volume != first)


def gather_on_first_host(destination: Destination, step: int) -> None:
    """On all ranks together: make a checkpoint whole on rank 0's volume. The other hosts keep their files."""
    volumes, targets = destination.volumes, dict[str, int]()
    try:
        found = open_step(destination, step, verify=False)  # Each copy is checked as it arrives.
        targets = {file: 0 for file, present in found.files.present.items() if 0 not in present}
        if size := sum(found.files.manifest.shards[file].bytes for file in targets):
            control.current().run_on_rank_0(_WHAT, partial(_require_room, found.files, size))
            log.info("Gathering %s MB of step %d on %s.", f"{size / 1e6:,.1f}", step, volumes.hosts[0])
        _copy(destination, found, targets)
    except DtfError as error:
        if isinstance(error, DiskFull) and destination.rank == 0:  # The room is needed for weights and checkpoints.
            for file in targets.keys() & {path.name for path in destination.local.folder(step).glob("*")}:
                (destination.local.folder(step) / file).unlink()
        hosts = list_some(list(dict.fromkeys(volumes.hosts[volume] for volume in volumes.members)))
        log.warning(
            "%s is not whole on %s: %s. Its files are in the folders of that name on %s; copy them into one.",
            destination.storage.label_of(step),
            volumes.hosts[0],
            str(error).rstrip("."),
            hosts,
        )


def _require_room(files: Located, size: int) -> None:
    """Raise unless `size` more bytes fit into the folder, and leave room for this host's share of another save."""
    own = sum(shard.bytes for shard in files.manifest.shards.values()) - size
    needed = size + min(size, own)
    with suppress(OSError):
        # Some file systems report no size at all.
        if (usage := shutil.disk_usage(files.folder)).total and usage.free < needed:
            raise DiskFull(f"that needs {needed / 1e6:,.1f} MB, and only {usage.free / 1e6:,.1f} are free")


def _copy(destination: Destination, found: ResumePoint, targets: dict[str, int]) -> None:
    def adopt() -> None:
        if destination.manages_local:
            destination.local.adopt(found.step, found.text)

    on_all_ranks(control.current(), _WHAT, adopt)
    if targets:
        found.files.copy(targets)
