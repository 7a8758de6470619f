"""dtf for JAX. It needs no torch."""

try:
    import jax  # noqa: F401
except ModuleNotFoundError:
    raise ImportError("dtf.jax needs JAX: pip install jax, or 'jax[cuda12]' for NVIDIA's GPUs.") from None

from dtf.jax.collectives import all_gather, all_reduce, barrier, broadcast, reduce_scatter
from dtf.jax.int8 import Int8
from dtf.jax.layout import mesh, shard, shardings
from dtf.jax.run import Run, Step
from dtf.jax.weights import load, save
from dtf.jax.world import World, init

__all__ = [
    "Int8",
    "Run",
    "Step",
    "World",
    "all_gather",
    "all_reduce",
    "barrier",
    "broadcast",
    "init",
    "load",
    "mesh",
    "reduce_scatter",
    "save",
    "shard",
    "shardings",
]
