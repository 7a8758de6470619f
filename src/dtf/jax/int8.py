"""Gradients that travel as a byte a value, with error feedback."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dtf.errors import UsageError
from dtf.jax.layout import batch_parts
from dtf.jax.leaves import is_key

_BLOCK = 256


class Residual(NamedTuple):
    """What rounding has kept back so far: a row for each device. The mean of the rows is owed to the gradient."""

    unsent: Any


class Int8:
    """In place of `jax.value_and_grad(loss_fn)`, for `loss_fn(params, batch, *rest)` that is a mean over `batch`.

    `loss, grads, residual = int8(params, residual, batch, *rest)`. Keep the residual in the run's state.
    """

    def __init__(self, loss_fn: Callable[..., Any], mesh: Mesh) -> None:
        self._differentiate, self._mesh, self._devices = jax.value_and_grad(loss_fn), mesh, batch_parts(mesh)
        if mesh.shape["data"] != mesh.size:
            raise UsageError('int8 compression is for the data layout. Give it dtf.jax.mesh("data").')

    def init(self, params: Any) -> Residual:
        """The residual to begin with."""
        shape = self._devices, sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(params))
        rows = NamedSharding(self._mesh, PartitionSpec("data"))
        return Residual(jax.jit(lambda: jnp.zeros(shape, jnp.float32), out_shardings=rows)())

    def __call__(self, params: Any, residual: Residual, batch: Any, *rest: Any) -> tuple[Any, Any, Residual]:
        if self._devices == 1 or any(len(leaf) % self._devices for leaf in jax.tree.leaves(batch)):
            return *self._differentiate(params, batch, *rest), residual
        whole, cut = PartitionSpec(), PartitionSpec("data")
        specs = {"in_specs": (whole, cut, cut, whole), "out_specs": (whole, whole, cut)}
        return jax.shard_map(self._on_device, mesh=self._mesh, check_vma=False, **specs)(params, residual, batch, rest)  # type: ignore[no-any-return,call-overload]

    def _on_device(self, params: Any, residual: Residual, batch: Any, rest: Any) -> tuple[Any, Any, Residual]:
        """Each device sums one share of all gradients, rounds that again, and gathers the others' shares."""
        me, count = jax.lax.axis_index("data"), self._devices
        rest = jax.tree.map(lambda leaf: jax.random.fold_in(leaf, me) if is_key(leaf) else leaf, rest)
        loss, grads = self._differentiate(params, batch, *rest)
        flat, unravel = ravel_pytree(grads)
        owed = jnp.pad(flat.astype(jnp.float32) + residual.unsent[0], (0, -len(flat) % (count * _BLOCK)))
        shares = owed.reshape(count, -1, _BLOCK)
        mine = _encode(shares)
        total = _decode(*(jax.lax.all_to_all(part, "data", 0, 0) for part in mine)).sum(0)
        summed = _encode(total)
        mean = _decode(*(jax.lax.all_gather(part, "data") for part in summed)).reshape(-1)[: len(flat)] / count
        left = (shares - _decode(*mine)).at[me].add(total - _decode(*summed)).reshape(1, -1)[:, : len(flat)]
        kept = Residual(jnp.where(jnp.isfinite(left), left, 0))
        return jax.lax.pmean(loss, "data"), unravel(mean.astype(flat.dtype)), kept


def _encode(blocks: Any) -> tuple[Any, Any]:
    """A block with a value that is not finite arrives as NaN."""
    largest = jnp.abs(blocks).max(-1, keepdims=True)
    scales = jnp.where(jnp.isfinite(blocks).all(-1, keepdims=True), largest / 127, jnp.nan)
    return jnp.round(blocks / jnp.where(scales > 0, scales, 1)).clip(-127, 127).astype(jnp.int8), scales


def _decode(codes: Any, scales: Any) -> Any:
    return codes.astype(jnp.float32) * scales
