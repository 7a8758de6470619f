"""Plans a save: which files there are, what each holds, and which ranks write it where.

A piece that several ranks hold alike is cut into one part for each. No rank sees every rank's list of tensors: equal
lists are sent once, and tensors that are cut alike are planned as one group.
"""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from dtf.checkpoint.format.index import FileEntry, Index, TensorGroup
from dtf.checkpoint.format.shard_spec import ShardSpec, covers
from dtf.checkpoint.format.tensors import TensorHeader
from dtf.checkpoint.shares.volumes import Volumes
from dtf.errors import UsageError
from dtf.rpc.control import Control

#: The section of frozen parameters. Its files are linked into later checkpoints for as long as they stay the same.
FROZEN = "frozen"
#: Replicas do not share out less than this each. More files would cost more than they save.
SMALLEST_PART_BYTES = 1 << 25
_WHAT = "a checkpoint"

#: Which volumes keep a file, besides one whose ranks hold its tensors.
#: none: no other. partner: one other. first: as partner, and rank 0's if its ranks hold the tensors too.
#: holders: all whose ranks hold them, and at least two.
Copies = Literal["none", "partner", "first", "holders"]


class HeldPiece(NamedTuple):
    """A piece of a tensor that a rank can write."""

    name: str
    #: Of the whole tensor.
    header: TensorHeader
    spec: ShardSpec
    #: What the name of its file begins with.
    section: str
    #: Whether the ranks that hold this piece are known to have the same values, so that each may write a part of it.
    #: If not, the first rank's values count. Another's serve as a copy if they turn out to be the same.
    is_replica: bool


class Offer(NamedTuple):
    """What a rank holds, in two parts. Most ranks have the same `table`, and differ in their `spans`."""

    #: Rows of a header, a section, `is_replica` and the names of such tensors.
    table: list[Any]
    #: For each row, the spans of the rank's piece.
    spans: list[Any]

    @staticmethod
    def of(pieces: Iterable[HeldPiece]) -> "Offer":
        """The offer of a rank that holds these pieces."""
        rows: defaultdict[tuple[TensorHeader, str, bool, ShardSpec], list[str]] = defaultdict(list)
        for name, header, spec, section, is_replica in pieces:
            rows[header, section, is_replica, spec].append(name)
        return Offer([[*key[:3], names] for key, names in rows.items()], [key[3].spans for key in rows])


@dataclass(frozen=True)
class SavePlan:
    """The files of a checkpoint, and who writes them. Every rank has the same."""

    index: Index
    #: By file, the rank from whose tensors it is made.
    sources: dict[str, int]
    #: By file, the ranks that hold none of it, and fetch it from that rank for their volumes.
    receivers: dict[str, list[int]]

    def made_by(self, rank: int) -> list[str]:
        """The files whose bytes a rank provides, to write them or to send them."""
        return [file for file, entry in self.index.files.items() if rank in (*entry.ranks, self.sources[file])]

    def writers(self, file: str) -> list[int]:
        """The ranks that write a file, each to its own volume."""
        return [*self.index.files[file].ranks, *self.receivers[file]]

    @property
    def ranks(self) -> set[int]:
        """The ranks that have any part in the save."""
        return {rank for file, source in self.sources.items() for rank in (source, *self.writers(file))}


def agree_on_plan(
    job: Control,
    pieces: Iterable[HeldPiece],
    volumes: Volumes,
    copies: Copies,
    outline: Any = None,
    take_outlines: Callable[[list[Any]], None] = lambda outlines: None,
) -> SavePlan:
    """On all ranks together. On rank 0, `take_outlines` gets each distinct `outline`, which is any JSON value."""
    offer = Offer.of(pieces)
    digest = hashlib.sha256(json.dumps([offer.table, outline]).encode()).hexdigest()[:32] if job.size > 1 else ""
    summaries: list[Any] = []

    def first_with_each(sent: list[Any]) -> list[int]:
        summaries.extend(sent)
        return sorted({digest: rank for rank, (digest, _) in reversed(list(enumerate(sent)))}.values())

    senders = job.gather_and_broadcast(_WHAT, [digest, offer.spans], first_with_each)

    def decide(sent: list[Any]) -> list[Any]:
        tables = {summaries[rank][0]: sent[rank][0] for rank in senders}
        take_outlines([sent[rank][1] for rank in senders])
        plan = make_plan([Offer(tables[digest], spans) for digest, spans in summaries], volumes, copies)
        return [plan.index.to_json(), plan.sources, plan.receivers]

    index, sources, receivers = job.gather_and_broadcast(
        _WHAT, [offer.table, outline] if job.rank in senders else None, decide
    )
    return SavePlan(Index.from_json(index), sources, receivers)


#: Each a group's number, and one piece of all its tensors.
_Pieces = list[tuple[int, ShardSpec]]


class _Group(NamedTuple):
    """Tensors that all ranks hold alike, with the ranks that hold each distinct piece."""

    tensors: TensorGroup
    section: str
    are_replicas: bool
    holders: dict[ShardSpec, list[int]]


class _File(NamedTuple):
    """A planned file that has no name yet."""

    section: str
    entry: FileEntry
    source: int
    receivers: list[int]


def make_plan(offers: Sequence[Offer], volumes: Volumes, copies: Copies) -> SavePlan:
    """The plan for these ranks' offers. Ranks with equal tables must have the very same list."""
    # Widest types first, which leaves every tensor aligned in its file.
    groups = sorted(_groups(offers), key=lambda group: -group.tensors.header.item_bytes)
    tensors = [group.tensors for group in groups]

    def size_of(pieces: _Pieces) -> int:
        return sum(len(tensors[group].names) * spec.size * tensors[group].header.item_bytes for group, spec in pieces)

    shares: defaultdict[tuple[str, tuple[int, ...]], _Pieces] = defaultdict(list)
    for number, group in enumerate(groups):
        for spec, ranks in group.holders.items():
            if spec.size:
                shares[group.section, tuple(ranks)].append((number, spec))
    files: list[_File] = []
    for (section, holders), pieces in sorted(shares.items()):
        placer = _Placer(holders, volumes, copies)
        is_large = len(holders) > 1 and size_of(pieces) >= SMALLEST_PART_BYTES
        divided = [(group, spec) for group, spec in pieces if is_large and groups[group].are_replicas]
        count = max(1, min(len(placer.sources), size_of(divided) // SMALLEST_PART_BYTES))
        for part in range(count) if divided else ():
            cut = [(group, piece) for group, spec in divided if (piece := _part(spec, part, count))]
            files.append(placer.place(section, cut, placer.sources[part * len(placer.sources) // count], part))
        rest = [(group, spec) for group, spec in pieces if not (is_large and groups[group].are_replicas)]
        files.append(placer.place(section, rest, holders[0], 0))
    files = [file for file in files if file.entry.pieces]
    named = dict(zip(_file_names([file.section for file in files]), files, strict=True))
    return SavePlan(
        Index(tensors, {name: file.entry for name, file in named.items()}),
        {name: file.source for name, file in named.items()},
        {name: file.receivers for name, file in named.items()},
    )


def _groups(offers: Sequence[Offer]) -> list[_Group]:
    """Tensors fall into one group if they stand in the same rows of the same tables."""
    ranks_with: defaultdict[int, list[int]] = defaultdict(list)
    for rank, offer in enumerate(offers):
        ranks_with[id(offer.table)].append(rank)
    rows_of: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
    for first, *_ in ranks_with.values():
        for row, (*_, names) in enumerate(offers[first].table):
            for name in names:
                rows_of[name].append((first, row))
    alike: defaultdict[tuple[tuple[int, int], ...], list[str]] = defaultdict(list)
    for name, places in rows_of.items():
        alike[tuple(places)].append(name)
    groups = []
    for rows, names in alike.items():
        (dtype, shape, size), section, *_ = offers[rows[0][0]].table[rows[0][1]]
        header, are_replicas = TensorHeader(dtype, tuple(shape), size), True
        holders: defaultdict[ShardSpec, list[int]] = defaultdict(list)
        for first, row in rows:
            (dtype, shape, size), _, is_replica, _ = offers[first].table[row]
            if (dtype, tuple(shape), size) != header:
                if is_replica or ShardSpec.from_json(shape, offers[first].spans[row]) != ShardSpec.whole(shape):
                    raise unfit_piece(first, names[0])
                continue  # It is a whole tensor of that rank's own.
            are_replicas &= is_replica
            for rank in ranks_with[id(offers[first].table)]:
                holders[ShardSpec.from_json(shape, offers[rank].spans[row])].append(rank)
        if not covers(holders):
            raise missing_piece(names[0])
        in_order = {spec: sorted(ranks) for spec, ranks in holders.items()}
        groups.append(_Group(TensorGroup(header, names), section, are_replicas, in_order))
    return groups


def unfit_piece(rank: int, name: str) -> UsageError:
    """The error for a piece whose shape or type is not what it should be."""
    return UsageError(
        f"Rank {rank}'s part of {name} does not fit the other ranks' parts. Give a tensor its shape "
        "and dtype before the model is split, and alike on every rank."
    )


def missing_piece(name: str) -> UsageError:
    """The error for pieces that do not make up their tensor."""
    return UsageError(
        f"Only a part of {name} is here; other ranks hold the rest. Give dtf the split model or one of "
        "its modules, on every rank, and not a tensor that was taken out of it."
    )


def _part(spec: ShardSpec, part: int, count: int) -> ShardSpec | None:
    """One of `count` parts of a piece, cut along the first dimension that is long enough. Else part 0 is all of it."""
    dim = next((dim for dim, length in enumerate(spec.local_shape) if length >= count), None)
    if dim is None or count == 1:
        return None if part else spec
    length = spec.local_shape[dim]
    return spec.narrowed(dim, [(length * part // count, length * (part + 1) // count)])


class _Placer:
    """Chooses the volumes, and the ranks there, that write the files of a share which `holders` hold alike."""

    def __init__(self, holders: Sequence[int], volumes: Volumes, copies: Copies) -> None:
        self._volumes, self._copies = volumes, copies
        self._holders: dict[int, list[int]] = {}
        for rank in holders:
            if (volume := volumes.of_rank[rank]) is not None:
                self._holders.setdefault(volume, []).append(rank)
        storing = [rank for rank in holders if volumes.of_rank[rank] is not None]
        #: The ranks among which the share is divided.
        self.sources = (next(iter(self._holders.values()), []) if copies == "holders" else storing) or list(holders)

    def place(self, section: str, pieces: _Pieces, source: int, part: int) -> _File:
        """A file with these pieces of rank `source`. Successive parts go to successive ranks of the other volumes."""
        volumes, everywhere = self._volumes, list(self._volumes.members)
        home = volumes.of_rank[source]
        chosen = [everywhere[source % len(everywhere)] if home is None else home]
        if self._copies == "holders":
            chosen += self._holders
        if self._copies != "none":
            has_replicas = len(self._holders) > 1 and home is not None
            # Another replica writes the second copy without any traffic.
            second = volumes.partner(chosen[0], list(self._holders) if has_replicas else everywhere)
            chosen += [] if second is None else [second]
        if self._copies == "first" and 0 in self._holders:
            chosen.append(0)
        own, receivers = [], []
        for volume in dict.fromkeys(chosen):
            if volume == home:
                own.append(source)
            elif (ranks := self._holders.get(volume)) and home is not None:
                own.append(ranks[part % len(ranks)])
            else:
                receivers.append(volumes.member(volume, source))
        hosts = [volumes.hosts[rank] for rank in (*own, *receivers)] if len(everywhere) > 1 else []
        return _File(section, FileEntry([(group, spec.spans) for group, spec in pieces], own, hosts), source, receivers)


def _file_names(sections: Sequence[str]) -> list[str]:
    """Such as model.safetensors, or model-00003.safetensors in a section that has several files."""
    totals, numbered, names = Counter(sections), Counter[str](), []
    for section in sections:
        names.append(
            f"{section}-{numbered[section]:05}.safetensors" if totals[section] > 1 else f"{section}.safetensors"
        )
        numbered[section] += 1
    return names
