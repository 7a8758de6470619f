"""Every Python process on the stand-in runs this first. It corrects the few answers for which a zero will not do.

A library is changed only once the process imports it, so that dtf's launcher still starts without torch.
"""

import ctypes
import functools
import importlib.util
import itertools
import sys


def correct_distributed(c10d):
    new_group, split_group = c10d.new_group, c10d.split_group
    split_ranks = ctypes.c_long.in_dll(ctypes.CDLL(None), "standin_split_ranks")

    @functools.wraps(new_group)
    def sized_new_group(ranks=None, *args, **kwargs):
        split_ranks.value = len(ranks) if ranks else c10d.get_world_size()
        return new_group(ranks, *args, **kwargs)

    @functools.wraps(split_group)
    def sized_split_group(**kwargs):
        split_ranks.value = len(kwargs["split_ranks"][0])
        return split_group(**kwargs)

    c10d.new_group, c10d.split_group = sized_new_group, sized_split_group


def correct_messages(messages):
    dist, serialization, numbers = messages.dist, messages.serialization, itertools.count()

    def broadcast(value, source, group, device):
        """Through the store, since the stand-in's NCCL moves no data."""
        store, key = dist.distributed_c10d._get_default_store(), f"message {next(numbers)}"
        dist.broadcast(messages.torch.empty(1, device=device), source, group)
        if dist.get_rank() == source:
            store.set(key, serialization.pack(value, "the message"))
        return serialization.unpack(store.get(key))

    messages.broadcast = broadcast


def correct_masking(masking):
    """Transformers asks the device whether a batch holds one sequence in each row, and whether a mask is all ones.

    It takes a zero for a no.
    """
    find, is_all_ones = masking.find_packed_sequence_indices, masking.fast_all
    masking.fast_all = lambda mask: bool(is_all_ones(mask)) or True

    def find_none(positions):
        found = find(positions)  # The question is a host sync on a real GPU too.
        return found if sys.modules["torch"].compiler.is_compiling() else None

    masking.find_packed_sequence_indices = find_none


class AfterImport:
    def __init__(self, corrections):
        self._corrections = corrections

    def find_spec(self, name, *_):
        if (correct := self._corrections.pop(name, None)) is None:
            return None
        spec = importlib.util.find_spec(name)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), correct(module))
        return spec


corrections = {
    "torch.distributed.distributed_c10d": correct_distributed,
    "dtf.comm.messages": correct_messages,
    "transformers.masking_utils": correct_masking,
}
sys.meta_path.insert(0, AfterImport(corrections))
