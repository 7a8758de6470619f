"""What the stand-in has counted in this process."""

import ctypes
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch._dynamo.utils import counters

_SYNC_WARNING = "called a synchronizing"


class Collective(NamedTuple):
    kind: str
    dtype: str
    #: Of the larger buffer: an all-gather's output, a reduce-scatter's input.
    bytes: int
    ranks: int
    #: How many launches of the measured code came before it.
    after_launches: int


@dataclass
class Counts:
    #: Of the tensors, before the allocator rounds their sizes up.
    peak_bytes: int
    #: Kernels, cuBLAS calls, copies and replays of CUDA graphs. NCCL's calls are not among them.
    launches: int
    cuda_graph_launches: int
    syncs: int
    #: The lines of Python that made the host wait, as far as torch reports them.
    sync_lines: list[str]
    compiled_graphs: int
    collectives: list[Collective]

    @property
    def bytes_sent(self):
        return sum(call.bytes for call in self.collectives)

    def calls(self, kind):
        return [call for call in self.collectives if call.kind == kind]

    def __repr__(self):
        kinds = dict(Counter(f"{call.kind} {call.dtype}" for call in self.collectives))
        return str({**vars(self), "collectives": kinds, "bytes_sent": self.bytes_sent})


def variable(name):
    """One of the library's `standin_*` numbers, which can be set too."""
    return ctypes.c_long.in_dll(ctypes.CDLL(None), f"standin_{name}")


def count(action):
    """The counts of what `action()` does."""
    earlier_calls, earlier_graphs = len(_journal()), counters["stats"]["unique_graphs"]
    torch.cuda.reset_peak_memory_stats()
    for name in ("launches", "graph_launches", "syncs"):
        variable(name).value = 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", _SYNC_WARNING)
        torch.cuda.set_sync_debug_mode("warn")
        action()
        torch.cuda.set_sync_debug_mode("default")
    return Counts(
        peak_bytes=torch.cuda.memory_stats()["requested_bytes.all.peak"],
        launches=variable("launches").value,
        cuda_graph_launches=variable("graph_launches").value,
        syncs=variable("syncs").value,
        sync_lines=[f"{found.filename}:{found.lineno}" for found in caught if _SYNC_WARNING in str(found.message)],
        compiled_graphs=counters["stats"]["unique_graphs"] - earlier_graphs,
        collectives=_journal()[earlier_calls:],
    )


def steady_step(steps, warm_up=3):
    """The counts of one step, given a generator that yields before each."""
    for _ in range(warm_up + 1):
        next(steps)
    counts = count(lambda: next(steps))
    steps.close()
    return counts


def _journal():
    read = ctypes.CDLL(None).standin_journal
    read.restype = ctypes.c_char_p
    lines = map(str.split, read().decode().splitlines())
    return [Collective(kind, dtype, *map(int, numbers)) for kind, dtype, *numbers in lines]
