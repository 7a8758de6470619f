"""A pytree in dtf's checkpoint format."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from dtf.jax import files
from dtf.jax.int8 import Residual
from dtf.jax.leaves import as_bytes, is_array, named
from dtf.keeping.keeper import LOOP, Keeper
from dtf.keeping.timetable import Place
from dtf.store import tree
from dtf.store.tensors import Description


@dataclass(frozen=True)
class _Snapshot:
    """All of it is on this process's host."""

    outline: Any
    described: dict[str, Description]
    arrays: dict[str, Any]
    aliases: dict[str, str] = field(default_factory=dict)
    arrives_here: bool = True

    def files(self) -> dict[str, dict[str, Description]]:
        return {"state.safetensors": self.described}

    def frozen_digest(self) -> None:
        return None

    def first_ranks(self, value: bool) -> bool:
        return value

    def data(self, names: Iterable[str]) -> Iterator[Any]:
        return (as_bytes(self.arrays[name]) for name in names)


class Checkpointer(Keeper):
    def resume(self, state: Any, check: Callable[[dict[str, Any]], None]) -> tuple[int, Any, dict[str, Any] | None]:
        """The step, the state laid out as `state` is, and the loop's own, which `check` may refuse first."""
        self._outline(named(state), {})  # So that what cannot be stored is an error now.
        if (found := self._find(reader := files.Reader())) is None:
            return 0, state, None
        values, leaves, source = found.state["values"], named(state), self._source(found.step)
        check(loop := tree.restore(values["ranks"][0][LOOP], {}))
        files.require_same_names(leaves, nodes := values["model"][0], source)
        residuals = {id(it.unsent) for it in jax.tree.leaves(state, _is_residual) if _is_residual(it)}
        for name, dtype, shape in found.listing:
            host = reader.fetch(name, dtype, shape, found.rank)
            if not is_array(template := leaves[name]):  # jit makes an array of a number.
                leaves[name] = host.copy() if host.ndim else host.item()
                continue
            if id(template) in residuals and len(host) != len(template):
                host = np.broadcast_to(host.mean(0), (len(template), *host.shape[1:]))
            leaves[name] = files.like(template, host, name, source)
        leaves |= {name: tree.restore(nodes[name], {}) for name in nodes.keys() - {it[0] for it in found.listing}}
        self._note_resumed(found)
        return found.step, jax.tree.unflatten(jax.tree.structure(state), leaves.values()), loop

    def save(self, step: int, state: Any, loop: dict[str, Any], place: Place) -> None:
        """It is copied now, and written in the background."""
        self._join()
        taken_at, leaves = time.monotonic(), named(jax.block_until_ready(state))
        if self._is_new(step):
            writer = self._writer if place == "disk" else self._snapshots
            keeps_copy = self._is_elastic and not self._local_rank and self._memory.exists and not self._copies.error
            is_wanted = self._job.rank == 0 or keeps_copy
            outline, described = self._outline(leaves, loop)
            arrays = list(files.gather(leaves, described, is_wanted=is_wanted))
            if is_wanted:
                snapshot = _Snapshot(outline, described, dict(zip(described, arrays, strict=True)))
                (self._copies if self._job.rank else writer).start(step, snapshot, taken_at)
        self._note_saved(step, place)

    def _outline(self, leaves: dict[str, Any], loop: dict[str, Any]) -> tuple[Any, dict[str, Description]]:
        """The whole state stands as the one model, so that `dtf checkpoint export` can write it."""
        nodes = {
            name: {"$": "tensor", "name": name} if is_array(it) else tree.flatten(it, name, {})
            for name, it in leaves.items()
        }
        ranks = [{LOOP: tree.flatten(loop, LOOP, {})}, *[{}] * (self._job.size - 1)]
        outline = {"framework": self._framework, "model": [nodes], "modules": {}, "ranks": ranks}
        return outline, files.describe({name: it for name, it in leaves.items() if is_array(it)})


def _is_residual(node: Any) -> bool:
    return isinstance(node, Residual)
