"""A pytree in dtf's checkpoint format, and its settings, such as a learning rate, which a resume may change."""

import math
import re
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from dtf.checkpoint.base import BaseCheckpointer
from dtf.checkpoint.format import finite
from dtf.checkpoint.format.tensors import TensorHeader
from dtf.checkpoint.manager import LOOP
from dtf.checkpoint.save_policy import Place
from dtf.checkpoint.search import ResumePoint
from dtf.jax import files, shares
from dtf.jax.int8 import Residual
from dtf.jax.leaves import is_array, is_key, named, non_finite_kinds, to_host
from dtf.rpc import serialization

#: By a leaf's name: its dtype if it is an array, and its value if it is a single one.
Given = dict[str, list[Any]]

#: Scalars that are settings even though the loop changes them, as a schedule does. The first is Optax's.
_SCHEDULED = re.compile(r"(^|/)(hyperparams/.*|lr|learning_rate)$")


class JaxCheckpointer(BaseCheckpointer):
    """Saves and resumes a pytree."""

    #: The pytree as it is now, which its run keeps up to date.
    state: Any = None
    #: The checkpoint of `resume_from`, once it is loaded.
    _chosen: ResumePoint | None = None

    def resume(self, state: Any, check: Callable[[dict[str, Any]], None]) -> tuple[int, Any, dict[str, Any] | None]:
        """Return the step, the stored state laid out like `state`, and the loop's state, which `check` may refuse."""
        self._outline(named(state), {})  # So that what cannot be stored is an error now.
        self.state = state
        self._expected = self._scan_all_ranks()
        if (found := self.manager.find_newest()) is None:
            return 0, state, None
        values, leaves, source = found.state["values"], named(state), self.manager.label_of(found.step)
        check(loop := serialization.restore(values["ranks"][0][LOOP], {}))
        files.require_same_names(leaves, nodes := values["model"][0], source)
        residuals = {id(node.unsent) for node in jax.tree.leaves(state, _is_residual) if _is_residual(node)}
        headers = found.files.index.headers
        # Only a JAX array of the stored shape is read piece by piece.
        laid_out = {name: leaves[name] for name in headers if shares.is_laid_out(leaves[name], headers[name])}
        for name, loaded in shares.load(found.files, laid_out).items():
            if name in laid_out:
                leaves[name] = loaded
            elif not is_array(template := leaves[name]):  # jit makes an array of a number.
                leaves[name] = loaded if loaded.ndim else loaded.item()
            elif id(template) in residuals and len(loaded) != len(template):
                mean = np.broadcast_to(loaded.mean(0), (len(template), *loaded.shape[1:]))
                leaves[name] = files.like(template, mean, name, source)
            else:
                leaves[name] = files.like(template, loaded, name, source)
        leaves |= {name: serialization.restore(nodes[name], {}) for name in nodes.keys() - headers.keys()}
        self.state = jax.tree.unflatten(jax.tree.structure(state), leaves.values())
        self._expect_as_stored(found)
        if found.origin:
            self._chosen = found
        else:
            self.manager.note_resumed(found)
        return found.step, self.state, loop

    def note_accepted(self) -> None:
        """Call it after `resume` and the run's last check. Only now does a rollback change the directory."""
        if self._chosen:
            self.manager.note_resumed(self._chosen)

    def save(self, step: int, loop: dict[str, Any], *, wait: bool = False, place: Place = "disk") -> None:
        self.require_finite(step)
        self.manager.join()
        taken_at, leaves = time.monotonic(), named(jax.block_until_ready(self.state))
        if self.manager.needs_saving(step):
            outline, headers = self._outline(leaves, loop)
            state = {"values": outline, "aliases": {}}
            snapshot = shares.take(leaves, headers, state, *self.manager.placement(place, is_last=wait))
            self.manager.write(step, snapshot, place, taken_at, wait=wait)
        self.manager.note_saved(step, place)

    def _scan(self) -> finite.NonFinite:
        found = {name: non_finite_kinds(leaf) for name, leaf in named(self.state).items()}
        return {name: kinds for name, kinds in found.items() if kinds}

    def _outline(self, leaves: dict[str, Any], loop: dict[str, Any]) -> tuple[Any, dict[str, TensorHeader]]:
        """The whole state stands as the one model, so that `dtf checkpoint export` can write it."""
        nodes = {
            name: {"$": "tensor", "name": name} if is_array(leaf) else serialization.flatten(leaf, name, {})
            for name, leaf in leaves.items()
        }
        ranks = [{LOOP: serialization.flatten(loop, LOOP, {})}, *[{}] * (self._job.size - 1)]
        outline: dict[str, Any] = {"framework": "jax", "model": [nodes], "modules": {}, "ranks": ranks}
        outline[finite.EXPECTED] = self._expected
        return outline, files.describe({name: leaf for name, leaf in leaves.items() if is_array(leaf)})


def _is_residual(node: Any) -> bool:
    return isinstance(node, Residual)


def describe_settings(state: Any) -> Given:
    """What the script gives, before any checkpoint is loaded."""
    return {
        name: [str(leaf.dtype) if is_array(leaf) else None, _scalar(leaf)]
        for name, leaf in named(state).items()
        if not is_key(leaf)
    }


def apply_settings(was: Given, given: Any, stored: Any) -> tuple[Any, list[str]]:
    """`stored` with the settings that `given` has changed from `was`, and those changes in words.

    A scalar that training has changed, such as a bias or a count, is no setting, and keeps the checkpoint's value.
    """
    leaves, own, changes = named(stored), named(given), []
    for name, (dtype, value) in describe_settings(given).items():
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
