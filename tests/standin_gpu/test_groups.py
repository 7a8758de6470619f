"""How often a mesh splits the world's NCCL communicator, which takes all ranks each time."""

import pytest
import torch
import torch.distributed as dist

from dtf.comm import mesh
from tests.standin_gpu.counts import count
from tests.standin_gpu.solo import as_rank

pytestmark = pytest.mark.standin

SIZES = {"data": 8, "sharded": 8, "tensor": 8}


def splits():
    return dist.group.WORLD._get_backend(torch.device("cuda")).comm_split_count()


def make_mesh(at_once):
    if not at_once:
        mesh._can_make_at_once = lambda _: False
    grid = mesh.Mesh(SIZES)
    groups = [grid.axis(name).group for name in SIZES]
    for_mesh = splits()
    assert mesh.group_among([[0, 1], [2, 3]]) is None
    calls = count(lambda: [dist.all_reduce(torch.ones(1, device="cuda"), group=group) for group in groups]).collectives
    assert [call.ranks for call in calls] == [8, 8, 8]
    described = [(group.group_name, dist.get_process_group_ranks(group)) for group in groups]
    return (for_mesh, splits() - for_mesh), described


def test_a_dimension_takes_one_split_at_512_ranks():
    (ours, our_groups), (one_by_one, their_groups) = (as_rank(300, 512, make_mesh, flag) for flag in (True, False))
    assert (ours, one_by_one) == ((3, 1), (192, 2))
    assert our_groups == their_groups
