"""The collectives, between processes and outside `jit`. Plain numbers travel with the check that begins each."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dtf.errors import UsageError, require_int
from dtf.jax.leaves import is_array, is_key, named, plain
from dtf.jax.world import init
from dtf.rpc import control
from dtf.rpc.numbers import reduction, require_alike

Op = Literal["sum", "mean", "max", "min", "product"]


def all_reduce(tree: Any, op: Op = "sum") -> Any:
    """The element-wise sum (or other `op`) of all processes' arrays and numbers."""
    return _collective(f"all_reduce({op})", tree, lambda leaf, _: _across(leaf, op), reduction(op))


def reduce_scatter(tree: Any, op: Op = "sum") -> Any:
    """This process's equal part, along the first dimension, of what `all_reduce` would give."""
    world, _ = init(), reduction(op)
    for name, leaf in named(tree).items():
        if not np.ndim(leaf) or len(leaf) % world.size:
            raise UsageError(f"reduce_scatter cannot cut {name}, of shape {np.shape(leaf)}, into {world.size} parts.")
    return _collective(f"reduce_scatter({op})", tree, lambda leaf, _: _across(leaf, op, scatters=True), list)


def all_gather(tree: Any) -> Any:
    """All processes' arrays joined along their first dimension, which may differ; numbers as a list."""

    def gather(leaf: Any, lengths: list[int]) -> Any:
        leaf = jnp.atleast_1d(leaf)
        rows = _across(jnp.pad(leaf, [(0, max(lengths) - len(leaf))] + [(0, 0)] * (leaf.ndim - 1)), None)
        return jnp.concatenate([row[:length] for row, length in zip(rows, lengths, strict=True)])

    return _collective("all_gather", tree, gather, list, is_ragged=True)


def broadcast(tree: Any, src: int = 0) -> Any:
    """The values of process `src`. All give the same structure and shapes."""
    if require_int("src", src, 0) >= init().size:
        raise UsageError(f"src is {src}, and there are {init().size} process(es).")
    return _collective(f"broadcast from {src}", tree, lambda leaf, _: _across(leaf, src), lambda numbers: numbers[src])


def barrier() -> None:
    """Wait until every process's script has come here."""
    init()
    control.current().gather_and_broadcast("barrier")


def _collective(
    what: str,
    tree: Any,
    of_array: Callable[[Any, list[int]], Any],
    of_numbers: Callable[[list[Any]], Any],
    is_ragged: bool = False,
) -> Any:
    init()
    leaves, kinds, numbers = named(tree), list[str](), list[Any]()
    for name, leaf in leaves.items():
        if isinstance(leaf, jax.Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated):
            raise UsageError(f"{name} is spread over the processes already. Compute with it, and JAX does the rest.")
        if is_array(leaf):
            kinds.append(f"{name}: {leaf.dtype} {['any', *leaf.shape[1:]] if is_ragged else list(leaf.shape)}")
            numbers.append(len(leaf) if leaf.ndim else 1)
        elif isinstance(leaf, int | float | np.number | np.bool_):
            kinds.append(f"{name}: a number")
            numbers.append(leaf.item() if isinstance(leaf, np.generic) else leaf)
        else:
            raise UsageError(f"{what} takes arrays and numbers, but {name} is a {type(leaf).__name__}.")

    def decide(sent: list[Any]) -> list[Any]:
        require_alike(what, sent)
        return list(zip(*(theirs for _, theirs in sent), strict=True))

    results = []
    for leaf, column in zip(
        leaves.values(), control.current().gather_and_broadcast(what, [kinds, numbers], decide), strict=True
    ):
        if not is_array(leaf):
            results.append(of_numbers(list(column)))
            continue
        if isinstance(leaf, np.ndarray) and jax.dtypes.canonicalize_dtype(leaf.dtype) != leaf.dtype:
            with jax.enable_x64(True):  # Or JAX would cut it to 32 bits.
                results.append(np.array(of_array(leaf, column)))
            continue
        data = plain(leaf)
        result = of_array(data if getattr(data, "is_fully_addressable", True) else data.addressable_data(0), column)
        results.append(jax.random.wrap_key_data(result, impl=jax.random.key_impl(leaf)) if is_key(leaf) else result)
    return jax.tree.unflatten(jax.tree.structure(tree), results)


@cache
def _processes() -> Mesh:
    return Mesh(np.array([jax.local_devices(rank)[0] for rank in range(init().size)]), ("process",))


def _combine(rows: Any, how: str | int | None) -> Any:
    if not isinstance(how, str):
        return rows if how is None else rows[how]
    result = getattr(jnp, "prod" if how == "product" else how)(rows, 0)
    may_drop_nan = how in ("max", "min") and jnp.issubdtype(rows.dtype, jnp.floating)
    return jnp.where(jnp.isnan(rows).any(0), jnp.nan, result) if may_drop_nan else result


@cache
def _compiled(how: str | int | None, scatters: bool) -> Any:
    spec = PartitionSpec("process") if scatters else PartitionSpec()
    return jax.jit(partial(_combine, how=how), out_shardings=NamedSharding(_processes(), spec))


def _across(leaf: Any, how: str | int | None, scatters: bool = False) -> Any:
    """Of all processes' arrays as rows: a reduction by its name, one row, or with None all."""
    mine = jax.device_put(jnp.asarray(leaf)[None], jax.local_devices()[0])
    sharding = NamedSharding(_processes(), PartitionSpec("process"))
    rows = jax.make_array_from_single_device_arrays((init().size, *mine.shape[1:]), sharding, [mine])
    # By way of the host, as an array that is committed to one device could not enter a computation on the mesh.
    return jnp.asarray(np.asarray(_compiled(how, scatters)(rows).addressable_data(0)))
