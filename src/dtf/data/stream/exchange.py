"""Sends a step's samples from the ranks that have read them to the ranks that train on them.

They travel between the hosts' memory, so no device has to wait.
"""

import itertools
from collections import defaultdict
from functools import cache
from typing import Any

from dtf.comm import messages
from dtf.comm.fields import as_fields, from_fields, unsendable_type
from dtf.comm.mesh import group_among
from dtf.data.schedule import Schedule
from dtf.rpc import control


class CannotSend(Exception):
    """Raised on all ranks together, with the name of a type in some rank's samples."""


class SampleExchange:
    """Connects this rank with one rank of each other data rank. All ranks make it, and call its methods, together."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._shares = schedule, cache(self._find_shares)
        job, ranks_of = control.current(), defaultdict[int, list[int]](list)
        for rank, data_rank in enumerate(job.gather_and_broadcast("the start of the stream", schedule.rank)):
            ranks_of[data_rank].append(rank)
        # The ranks that split one model read the same samples, so each deals only with its counterparts.
        lines = list(zip(*(ranks_of[data_rank] for data_rank in range(schedule.size)), strict=True))
        self._group = group_among(lines, on_host=True, purpose="samples", connect_all=True)
        own_line = next(line for line in lines if job.rank in line)
        #: By data rank, its number in the group.
        self._peers = [sorted(own_line).index(rank) for rank in own_line]

    def require_sendable(self, samples: list[Any]) -> None:
        """Raise `CannotSend` unless every rank's `samples` can be sent."""
        found = control.current().gather_and_broadcast("the sending of samples", unsendable_type(samples), _first_name)
        if found:
            raise CannotSend(found)

    def redistribute(self, samples: list[Any], held: list[range]) -> list[Any]:
        """This rank's share of a step. `held` has the places of each data rank's `samples`, which are consecutive."""
        rank, wanted = self._schedule.rank, self._shares(held[-1].stop)
        if held == wanted:
            return samples
        first, own_peer = held[rank].start, self._peers[rank]
        outgoing = {
            peer: samples[places.start - first : places.stop - first]
            for peer, share in zip(self._peers, wanted, strict=True)
            if (places := _overlap(held[rank], share))
        }
        kept = outgoing.pop(own_peer, [])
        self.require_sendable(list(outgoing.values()))
        sources = [peer for peer, places in zip(self._peers, held, strict=True) if _overlap(places, wanted[rank])]
        received = messages.exchange(
            {peer: as_fields(part) for peer, part in outgoing.items()},
            [peer for peer in sources if peer != own_peer],
            self._group,
        )
        parts = [kept if peer == own_peer else from_fields(received[peer]) for peer in sources]
        return [sample for part in parts for sample in part]

    def _find_shares(self, samples: int) -> list[range]:
        """The places that each data rank trains on, in a step of that many samples."""
        counts = [sum(map(len, self._schedule.assign(samples, rank))) for rank in range(self._schedule.size)]
        return list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(counts)])))


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _first_name(names: list[str | None]) -> str | None:
    return next(filter(None, names), None)
