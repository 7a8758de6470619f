"""A pytree's leaves by name, and their way between the devices and the host."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from numpy.typing import NDArray

from dtf.checkpoint.format.finite import INFINITY, MINUS_INFINITY, NAN
from dtf.errors import UsageError


def named(tree: Any) -> dict[str, Any]:
    """A pytree's leaves, by paths such as `params/blocks/0/qkv`."""
    found: dict[str, Any] = {}
    for path, leaf in jax.tree.flatten_with_path(tree)[0]:
        name = jax.tree_util.keystr(path, simple=True, separator="/") or "value"
        while name in found:
            name += "'"
        found[name] = leaf
    return found


def is_array(leaf: Any) -> bool:
    """Whether a leaf is an array of JAX or NumPy."""
    return isinstance(leaf, jax.Array | np.ndarray)


def is_key(leaf: Any) -> bool:
    """Whether a leaf is a typed random key."""
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def plain(leaf: Any) -> Any:
    """A random key as its numbers; any other leaf as it is."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def non_finite_kinds(leaf: Any) -> list[str]:
    """Which of NaN and the two infinities occur in this process's shards of a leaf."""
    if not (is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)):
        return []
    if isinstance(leaf, np.ndarray):
        flags = [_flags(leaf, np)]
    elif leaf.is_deleted():  # A step has taken it as a donation.
        return []
    else:
        flags = [_flags_on_device(shard.data, jnp) for shard in leaf.addressable_shards]
    return [
        kind for kind, *held in zip((NAN, INFINITY, MINUS_INFINITY), *jax.device_get(flags), strict=True) if any(held)
    ]


def _flags(array: Any, library: Any) -> Any:
    return library.stack([library.isnan(array).any(), (array == np.inf).any(), (array == -np.inf).any()])


_flags_on_device = jax.jit(_flags, static_argnums=1)


def as_bytes(host: NDArray[Any]) -> Any:
    """A host array's bytes, in row-major order."""
    return np.ascontiguousarray(host).reshape(-1).view(np.uint8).data


@cache
def _gatherer(mesh: Any) -> Any:
    return jax.jit(lambda array: array, out_shardings=NamedSharding(mesh, PartitionSpec()))


def whole(leaf: Any) -> Any:
    """A leaf gathered so that NumPy can read it. Every process must call it."""
    leaf = plain(leaf)
    is_spread = isinstance(leaf, jax.Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated)
    return _gatherer(leaf.sharding.mesh)(leaf).block_until_ready() if is_spread else leaf


def to_host(leaf: Any) -> NDArray[Any]:
    """A whole leaf as a NumPy array. Every process must call it."""
    return np.asarray(whole(leaf))


def place(host: NDArray[Any], sharding: Sharding, like: Any = None) -> Any:
    """A JAX array with this sharding, for which each process takes its own parts of `host`."""
    _require_fit(host)
    return place_parts(host.shape, sharding, lambda index: np.array(host[index]), like)


def place_parts(shape: tuple[int, ...], sharding: Sharding, part: Callable[[Any], NDArray[Any]], like: Any) -> Any:
    """A JAX array with this sharding. `part` gives the values at one device's index. It is a key if `like` is."""
    array = jax.make_array_from_callback(shape, sharding, lambda index: _require_fit(part(index)))
    return jax.random.wrap_key_data(array, impl=jax.random.key_impl(like)) if is_key(like) else array


def _require_fit(host: NDArray[Any]) -> NDArray[Any]:
    narrow = jax.dtypes.canonicalize_dtype(host.dtype)
    if narrow != host.dtype and host.dtype.kind in "iu" and (host.astype(narrow) != host).any():
        raise UsageError(
            f"JAX would cut {host.dtype} values down to {narrow}. Set jax_enable_x64, or keep an int out of jit."
        )
    return host
