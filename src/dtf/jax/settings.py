"""The settings in a pytree, such as a learning rate or a dtype, which the script may give differently on a resume."""

import math
import re
from typing import Any

import jax

from dtf.jax.leaves import is_array, is_key, named, to_host

#: By a leaf's name: its dtype if it is an array, and its value if it is a single one.
Given = dict[str, list[Any]]

#: Scalars that are settings even though the loop changes them, as a schedule does. The first is Optax's.
_SCHEDULED = re.compile(r"(^|/)(hyperparams/.*|lr|learning_rate)$")


def describe(state: Any) -> Given:
    """What the script gives, before any checkpoint is loaded."""
    return {
        name: [str(leaf.dtype) if is_array(leaf) else None, _scalar(leaf)]
        for name, leaf in named(state).items()
        if not is_key(leaf)
    }


def settle(was: Given, given: Any, stored: Any) -> tuple[Any, list[str]]:
    """`stored` with the settings that `given` has changed from `was`, and those changes in words.

    A scalar that training has changed, such as a bias or a count, is no setting, and keeps the checkpoint's value.
    """
    leaves, own, changes = named(stored), named(given), []
    for name, (dtype, value) in describe(given).items():
        old_dtype, old_value = was.get(name, (dtype, value))
        held = _scalar(leaves[name])
        is_setting = _SCHEDULED.search(name) or _is_close(held, old_value)
        if dtype and old_dtype and dtype != old_dtype and is_array(leaves[name]):
            leaves[name] = leaves[name].astype(own[name].dtype)
            changes.append(f"{name} as {old_dtype} (now {dtype})")
        elif is_setting and repr(value) not in (repr(old_value), repr(held)):
            leaves[name] = own[name]
            changes.append(f"{name} {old_value} (now {value})")
    return jax.tree.unflatten(jax.tree.structure(stored), leaves.values()), changes


def _scalar(leaf: Any) -> Any:
    if hasattr(leaf, "shape"):
        leaf = None if leaf.shape else to_host(leaf).item()
    return leaf if isinstance(leaf, bool | int | float | str) else None


def _is_close(first: Any, second: Any) -> bool:
    """jit makes a float32 of a Python float."""
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-7)
    return bool(first == second)
