"""Shares the writing of weights out among the ranks that can reach their folder.

All of one file is written from one machine. Clients of NFS cache pages, and two that wrote into one file at once could
overwrite each other's bytes. The ranks of one machine have one cache, so they share a file's tensors.
"""

import hashlib
import os
import socket
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from dtf.checkpoint.format import finite
from dtf.checkpoint.shares import plan
from dtf.checkpoint.shares.together import RankFailed, attempt_on_all_ranks
from dtf.checkpoint.shares.volumes import Volumes
from dtf.checkpoint.weights.output import Group, Output, WholeTensors, filling
from dtf.rpc import control

_WHAT = "the saving of weights"
#: Each has a connection to every rank that holds a piece, and a whole tensor in memory.
_MOST_WRITERS = 64


def write(describe: Callable[[], Output | None], source: WholeTensors) -> None:
    """On all ranks together: write the Output that rank 0 describes. A rank that describes the same one may help."""
    job = control.current()
    output: Output | None = None
    digest = None

    with ExitStack() as stack:

        def on_all_ranks(action: Callable[[], Any]) -> list[Any]:
            try:
                return attempt_on_all_ranks(job, _WHAT, action)
            except RankFailed as failure:
                job.run_on_rank_0(_WHAT, stack.close)  # The staging folder is gone before any rank goes on.
                raise failure.kind(str(failure)) from None

        def begin() -> list[Any] | None:
            nonlocal output, digest
            if (output := describe()) is not None:
                digest = hashlib.sha256(repr([output.places, [group.sources for group in output.groups]]).encode())
            if job.rank != 0:
                return None
            assert output and digest
            return [stack.enter_context(output.staging()).name, digest.hexdigest(), bool(output.old_files())]

        staged_name, first_digest, replaces = on_all_ranks(begin)[0]
        machine = None
        if output and digest and digest.hexdigest() == first_digest:
            machine = _machine(output.folder / staged_name / next(iter(output.files)))
        labels = job.gather_and_broadcast(_WHAT, machine or ("first" if job.rank == 0 else None))

        def fill() -> finite.NonFinite:
            if output is None or labels[job.rank] is None:
                return {}
            machines = list(Volumes.by_label(labels, labels).members.values())
            groups = assign(output, machines).get(job.rank, [])
            files = {output.places[name].file for group in groups for name in group.results}
            if job.rank == 0 and not output.places:
                files = set(output.files)
            with filling(output, output.folder / staged_name, files, scans=replaces) as filler:
                filler.put_groups(groups, source)
            return filler.not_finite

        def commit() -> None:
            assert output
            with stack:
                output.commit(output.folder / staged_name, not_finite)

        not_finite = finite.union(on_all_ranks(fill))
        job.run_on_rank_0(_WHAT, commit)


def assign(output: Output, machines: Sequence[Sequence[int]]) -> dict[int, list[Group]]:
    """What each rank writes, given the ranks of each machine. A group that spans two machines' files is made twice."""
    total_bytes = sum(place.header.bytes for place in output.places.values())
    most_writers = max(1, min(_MOST_WRITERS, total_bytes // plan.SMALLEST_PART_BYTES))
    machines = machines[: min(len(output.files), most_writers)]
    machine_of = {file: number % len(machines) for number, file in enumerate(output.files)}
    #: By machine, the bytes that each of its writers has been given.
    loads = [dict.fromkeys(ranks[: most_writers // len(machines)], 0) for ranks in machines]
    assigned: defaultdict[int, list[Group]] = defaultdict(list)
    for group in output.groups:
        for machine in sorted({machine_of[output.places[name].file] for name in group.results}):
            results = {
                name: header
                for name, header in group.results.items()
                if machine_of[output.places[name].file] == machine
            }
            rank = min(loads[machine], key=loads[machine].__getitem__)
            loads[machine][rank] += sum(header.bytes for header in results.values())
            assigned[rank].append(group._replace(results=results))
    return dict(assigned)


def _machine(staged_file: Path) -> str | None:
    """A label that ranks share if they write this file through one cache; None if this rank cannot write it.

    The name of a staging folder is random, so whoever finds the file has rank 0's own.
    """
    boot = ""
    with suppress(OSError):  # Containers on several machines may have one host name.
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    with suppress(OSError), staged_file.open("r+b") as file:
        return f"{socket.gethostname()} {boot} {os.fstat(file.fileno()).st_dev}"
    return None
