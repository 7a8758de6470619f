"""Gives rounds to a script that calls `torch.distributed` itself, and may never import dtf."""

import functools
from typing import Any


def install() -> None:
    """Replace `init_process_group` and `new_group`.

    Torch calls this at the end of its own import, through `comm/plugin`, so dtf's modules are imported only later.
    """
    import torch.distributed as dist

    original, new_group = dist.init_process_group, dist.new_group

    @functools.wraps(original)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        from dtf.comm import world

        if not world.awaits_rounds():
            original(*args, **kwargs)
        else:
            world.connect()

    @functools.wraps(new_group)
    def whole_group(ranks: Any = None, *args: Any, **kwargs: Any) -> Any:
        from dtf.errors import UsageError
        from dtf.wan.process_group import WanProcessGroup

        if not isinstance(dist.group.WORLD, WanProcessGroup):
            return new_group(ranks, *args, **kwargs)
        if ranks is not None and sorted(ranks) != list(range(dist.get_world_size())):
            raise UsageError("Every island takes part in a round, so a group of only some ranks cannot cross islands.")
        return dist.group.WORLD

    for module in (dist, dist.distributed_c10d):
        vars(module).update(init_process_group=init_process_group, new_group=whole_group)
