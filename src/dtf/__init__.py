"""Distributed training: one script, the same model on any number of devices."""

import gc
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dtf.checkpoint.torch.checkpointer import Checkpointer
    from dtf.checkpoint.torch.weights.api import load, save
    from dtf.comm.collectives import all_gather, all_reduce, barrier, broadcast, reduce_scatter
    from dtf.comm.world import World, init
    from dtf.compress.builtin import BF16, Int4, Int8, Sparse
    from dtf.compress.codec import Codec
    from dtf.compress.powersgd import PowerSGD
    from dtf.data.pack import pack
    from dtf.data.stream.shards import Stream
    from dtf.errors import DtfError
    from dtf.launch.spawn import spawn
    from dtf.log import get_logger
    from dtf.metrics.history import History
    from dtf.parallel.average import MovingAverage
    from dtf.parallel.expert.expert_list import ExpertList
    from dtf.parallel.matrices import map_matrices
    from dtf.parallel.model import DistributedModel
    from dtf.parallel.muon import MuonAdamW
    from dtf.parallel.options import Auto, Context, Data, Expert, Pipeline, Sharded, Tensor
    from dtf.pool.client.pool import Pool
    from dtf.train.causal_lm import CausalLMLoss
    from dtf.train.run import Run
    from dtf.train.step import Step

__version__ = "0.1.0"

__all__ = [
    "BF16",
    "Auto",
    "CausalLMLoss",
    "Checkpointer",
    "Codec",
    "Context",
    "Data",
    "DistributedModel",
    "DtfError",
    "Expert",
    "ExpertList",
    "History",
    "Int4",
    "Int8",
    "MovingAverage",
    "MuonAdamW",
    "Pipeline",
    "Pool",
    "PowerSGD",
    "Run",
    "Sharded",
    "Sparse",
    "Step",
    "Stream",
    "Tensor",
    "World",
    "all_gather",
    "all_reduce",
    "barrier",
    "broadcast",
    "get_logger",
    "init",
    "load",
    "map_matrices",
    "pack",
    "reduce_scatter",
    "save",
    "spawn",
]

# Names load on first use, so that the launcher never pays for importing torch.
_NAMES_BY_MODULE = {
    "checkpoint.torch.checkpointer": ["Checkpointer"],
    "checkpoint.torch.weights.api": ["load", "save"],
    "comm.collectives": ["all_gather", "all_reduce", "barrier", "broadcast", "reduce_scatter"],
    "comm.world": ["World", "init"],
    "compress.builtin": ["BF16", "Int4", "Int8", "Sparse"],
    "compress.codec": ["Codec"],
    "compress.powersgd": ["PowerSGD"],
    "data.pack": ["pack"],
    "data.stream.shards": ["Stream"],
    "errors": ["DtfError"],
    "launch.spawn": ["spawn"],
    "log": ["get_logger"],
    "metrics.history": ["History"],
    "parallel.average": ["MovingAverage"],
    "parallel.expert.expert_list": ["ExpertList"],
    "parallel.matrices": ["map_matrices"],
    "parallel.model": ["DistributedModel"],
    "parallel.muon": ["MuonAdamW"],
    "parallel.options": ["Auto", "Context", "Data", "Expert", "Pipeline", "Sharded", "Tensor"],
    "pool.client.pool": ["Pool"],
    "train.causal_lm": ["CausalLMLoss"],
    "train.run": ["Run"],
    "train.step": ["Step"],
}


def _import(module: str) -> Any:
    """Import with the garbage collector paused: it would spend 0.4 s scanning torch's objects as they are made."""
    if not gc.isenabled():
        return import_module(module)
    gc.disable()
    try:
        return import_module(module)
    finally:
        gc.freeze()  # Together, these two move the new objects to the oldest generation unscanned.
        gc.unfreeze()
        gc.enable()


import_module("dtf.comm.early").start_with_torch()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                try:
                    globals()[name] = getattr(_import(f"dtf.{module}"), name)
                except ModuleNotFoundError as error:
                    from dtf.errors import POOL_ADVICE, POOL_PACKAGES

                    if error.name in POOL_PACKAGES:
                        raise ImportError(f"dtf.{name} needs {error.name}: {POOL_ADVICE}") from None
                    if error.name != "torch":
                        raise
                    raise ImportError(f"dtf.{name} needs PyTorch: pip install 'torch>=2.11'") from None
                return globals()[name]
        raise AttributeError(f"module 'dtf' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
