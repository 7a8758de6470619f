"""Meshes, and where on one each array of a pytree lies."""

import math
import re
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dtf.errors import UsageError, require_int
from dtf.jax.leaves import as_bytes, is_array, named, place, to_host
from dtf.jax.world import init
from dtf.rpc import control

AXES = ("data", "sharded", "tensor")
#: Those over which a batch is cut.
BATCH_AXES = AXES[:2]
#: A smaller array costs more to gather than it saves.
_FEWEST_SHARDED = 1024

Rules = Mapping[str, int] | None


def mesh(parallelism: str | Mapping[str, int | None] = "data") -> Mesh:
    """All devices, along the axes `data`, `sharded` and `tensor`. One size may be None, for all that is left."""
    init()
    asked = {parallelism: None} if isinstance(parallelism, str) else dict(parallelism)
    if unknown := [kind for kind in asked if kind not in AXES]:
        raise UsageError(f"A JAX mesh has the kinds data, sharded and tensor, not {unknown[0]!r}.")
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    named_product = math.prod(require_int(kind, size) for kind, size in asked.items() if size is not None)
    sizes = [asked.get(kind, 1) or len(devices) // named_product for kind in AXES]
    if math.prod(sizes) != len(devices):
        raise UsageError(
            f"The sizes {asked} do not multiply to the job's {len(devices)} device(s). Change them, or -n."
        )
    return Mesh(np.array(devices).reshape(sizes), AXES)


def batch_parts(mesh: Mesh) -> int:
    """Into how many parts a batch is cut."""
    if mesh.axis_names != AXES:
        raise UsageError(f"The mesh needs the axes {AXES}. Make it with dtf.jax.mesh().")
    return math.prod(mesh.shape[axis] for axis in BATCH_AXES)


def shardings(tree: Any, mesh: Mesh, tensor: Rules = None) -> Any:
    """For each array: cut over `tensor` as the rules say, and over `sharded` along its longest dimension that fits.

    A rule is a regular expression that is found in an array's path, such as `blocks/0/qkv`, with the dimension to
    cut. An optimizer's state has the paths of its parameters inside its own, and so follows them.
    """
    leaves, rules = named(tree), dict(tensor or {})
    if mesh.shape["tensor"] > 1 and not rules:
        raise UsageError('Tensor parallelism needs to know what to cut, as in tensor={"mlp_in": 1, "mlp_out": 0}.')
    if idle := [rule for rule in rules if not any(re.search(rule, name) for name in leaves)]:
        raise UsageError(f"No array's path has {idle[0]!r} in it. They are like {next(iter(leaves), None)!r}.")

    def choose(name: str, leaf: Any) -> NamedSharding | None:
        if not hasattr(leaf, "shape"):
            return None
        shape, axes = leaf.shape, dict[int, str]()
        cut = next((dim for rule, dim in rules.items() if re.search(rule, name)), None)
        if cut is not None and -len(shape) <= cut < len(shape) and shape[cut] > 1:
            if shape[cut] % mesh.shape["tensor"]:
                raise UsageError(f"{name} has the shape {shape}, and tensor={mesh.shape['tensor']} does not divide it.")
            axes[cut % len(shape)] = "tensor"
        fitting = [dim for dim in range(len(shape)) if dim not in axes and shape[dim] % mesh.shape["sharded"] == 0]
        if fitting and math.prod(shape) >= _FEWEST_SHARDED:
            axes[max(fitting, key=shape.__getitem__)] = "sharded"
        used = {dim: axis for dim, axis in axes.items() if mesh.shape[axis] > 1}
        return NamedSharding(mesh, PartitionSpec(*map(used.get, range(max(used, default=-1) + 1))))

    return jax.tree.unflatten(jax.tree.structure(tree), [choose(*item) for item in leaves.items()])


def shard(tree: Any, mesh: Mesh, tensor: Rules = None) -> Any:
    """`tree` laid out as `shardings` says. Give a function that makes it, and no device ever holds it whole."""
    structure: Any = jax.tree.structure(tree)
    if structure.num_nodes == 1 and callable(tree):
        return jax.jit(tree, out_shardings=shardings(jax.eval_shape(tree), mesh, tensor))()
    return lay_out(tree, structure.flatten_up_to(shardings(tree, mesh, tensor)))


def lay_out(tree: Any, wanted: list[Any]) -> Any:
    """Place each leaf by its sharding in `wanted`, or leave it for None. A leaf must be equal on all processes."""
    leaves, sums = named(tree), {}
    for (name, leaf), sharding in zip(leaves.items(), wanted, strict=True):
        if sharding is None or not is_array(leaf) or getattr(leaf, "sharding", None) == sharding:
            continue
        host = to_host(leaf)
        leaves[name], sums[name] = place(host, sharding, like=leaf), zlib.crc32(as_bytes(host))
    everyones = control.current().gather_and_broadcast("the placing of arrays", sums)
    if odd := next((name for name in sums if any(theirs.get(name) != sums[name] for theirs in everyones)), None):
        raise UsageError(f"{odd} differs between processes. Make it from one seed, or use dtf.jax.broadcast.")
    return jax.tree.unflatten(jax.tree.structure(tree), leaves.values())
