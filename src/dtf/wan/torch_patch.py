"""In a job that has rounds, torch calls `install` at the end of its import. A script's own set-up then gets them."""

import functools
import os
from typing import Any


def install() -> None:
    import torch.distributed as dist

    if "DTF_ISLAND" not in os.environ:
        return
    start, new_group = dist.init_process_group, dist.new_group

    @functools.wraps(start)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        from dtf.comm import world

        if not world.is_to_be_carried():
            start(*args, **kwargs)
        else:
            world.connect()

    @functools.wraps(new_group)
    def whole_group(ranks: Any = None, *args: Any, **kwargs: Any) -> Any:
        from dtf.comm.carried import Group
        from dtf.errors import UsageError

        if not isinstance(dist.group.WORLD, Group):
            return new_group(ranks, *args, **kwargs)
        if ranks is not None and sorted(ranks) != list(range(dist.get_world_size())):
            raise UsageError("Every island takes part in a round, so a group of only some ranks cannot cross islands.")
        return dist.group.WORLD

    for module in (dist, dist.distributed_c10d):
        vars(module).update(init_process_group=init_process_group, new_group=whole_group)
