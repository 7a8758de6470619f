"""A mesh's process groups: how many a rank makes, and how many sockets they take."""

from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import dtf
from dtf.comm import compat, mesh, messages, world
from dtf.comm.mesh import group_among
from dtf.data.stream.exchange import SampleExchange
from tests.lab.ranks import on_ranks


def sum_of_ranks(group):
    total = torch.tensor(dtf.init().rank)
    dist.all_reduce(total, group=group)
    return total.item()


def test_a_rank_makes_one_call_for_disjoint_groups_and_the_ranks_agree_on_later_names():
    def job():
        dtf.init()
        found = []
        for lists in [[0, 1], [2, 3]], [[1, 4], [0, 3]], [[0, 1, 2], [2, 4]]:
            with mock.patch.object(dist, "new_group", wraps=dist.new_group) as new_group:
                group = group_among(lists)
            found.append((new_group.call_count, group and group.group_name))
            if group and len(found) < 3:
                found[-1] += (sum_of_ranks(group),)
        with mock.patch.object(compat, "split_color", lambda _: 7):
            assert not mesh._can_make_at_once(((0, 1), (2, 3)))
        return found, sum_of_ranks(dist.new_group(range(5)))

    results, totals = zip(*on_ranks(5, job), strict=True)
    first, second, overlapping = zip(*results, strict=True)
    assert first == ((1, "1", 1), (1, "1", 1), (1, "2", 5), (1, "2", 5), (1, None))
    assert second == ((1, "4", 3), (1, "3", 5), (1, None), (1, "4", 3), (1, "3", 5))
    assert overlapping == ((2, "5"), (2, "5"), (2, "6"), (2, None), (2, "6"))
    assert totals == (10,) * 5


@pytest.mark.slow
def test_a_large_group_on_the_host_connects_only_the_ranks_that_talk_and_does_so_at_once():
    """The group's timeout would not hold for a connection that is made later."""

    def job():
        rank = dtf.init().rank
        world._island, mesh._MOST_FULLY_CONNECTED = replace(world.island(), backend="nccl"), 4
        counts = [connections()]
        shared = group_among([range(6)], on_host=True)
        counts.append(connections())
        lane = group_among([range(6)], on_host=True, purpose="checkpoints")
        counts.append(connections())
        for source in range(1, 6):
            if rank == source:
                dist.send(torch.tensor([rank]), 0, lane)
            elif rank == 0:
                dist.recv(received := torch.tensor([0]), source, lane)
                assert received == source
        for group in shared, lane:
            assert sum_of_ranks(group) == 15
            assert messages.all_gather(rank, group, torch.device("cpu")) == list(range(6))
        counts.append(connections())
        return [after - before for before, after in pairwise(counts)]

    def connections():
        dtf.barrier()
        count = sum(found.status == "ESTABLISHED" for found in psutil.Process().net_connections())
        dtf.barrier()
        return count

    with_neighbours, with_first_rank, later = zip(*on_ranks(6, job), strict=True)
    assert (with_neighbours, with_first_rank, later) == ((2,) * 6, (5, 2, 3, 3, 3, 2), (0,) * 6)


def test_ranks_of_a_large_job_can_send_samples_to_ranks_that_send_too():
    def job():
        rank = dtf.init().rank
        world._island, mesh._MOST_FULLY_CONNECTED = replace(world.island(), backend="nccl"), 2
        held = [range(5), range(5, 6), range(6, 6)]
        schedule = SimpleNamespace(rank=rank, size=3, assign=lambda *_: [range(2)])
        return SampleExchange(schedule).redistribute(list(held[rank]), held)

    assert on_ranks(3, job, timeout_s=60) == [[0, 1], [2, 3], [4, 5]]
