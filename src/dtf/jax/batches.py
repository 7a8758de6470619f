"""A data set's samples as arrays on a mesh. Each process loads only those of its own devices."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dtf.data.schedule import Schedule
from dtf.errors import UsageError
from dtf.jax.layout import BATCH_AXES, batch_parts
from dtf.jax.leaves import is_array, named
from dtf.seeds import derive, preserve_host_rng, seed_host_rng

Collate = Callable[[list[Any]], Any]


class _Columns:
    """A pytree of equally long arrays as a map-style data set."""

    def __init__(self, columns: Any, length: int) -> None:
        self._columns, self._length = jax.tree.map(np.asarray, columns), length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        return jax.tree.map(lambda column: column[index], self._columns)


class Batches:
    """Loads each step's global batch."""

    def __init__(self, dataset: Any, schedule: Schedule, mesh: Mesh, collate: Collate | None) -> None:
        self._schedule, self._collate, self._parts = schedule, collate, batch_parts(mesh)
        self._cut, self._whole = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ([BATCH_AXES], []))
        self._rows: dict[int, dict[Any, range]] = {}
        columns = jax.tree.leaves(dataset) if isinstance(dataset, dict | tuple) else [dataset]
        self._is_arrays = all(map(is_array, columns))
        if self._is_arrays:
            if len(lengths := {len(column) for column in columns}) != 1:
                raise UsageError(f"The data set's arrays must be equally long, not {sorted(lengths)}.")
        elif isinstance(dataset, str | bytes | Mapping) or not all(
            hasattr(dataset, method) for method in ("__getitem__", "__len__")
        ):
            raise UsageError(
                f"A {type(dataset).__name__} is not a data set for JAX. Give an array, a tuple or dict of arrays, "
                "or an object with __getitem__ and __len__."
            )
        self.dataset = _Columns(dataset, lengths.pop()) if self._is_arrays else dataset
        self.length = len(self.dataset)
        if not self.length:
            raise UsageError("The data set is empty.")
        self._epoch: int | None = None
        self._is_checked = False

    def load(self, epoch: int, positions: range) -> Any:
        """The global batch of these positions in an epoch, laid out on the mesh.

        A batch that the devices do not divide is whole on each, so that its mean is still the true one.
        """
        count = len(positions)
        sharding = self._whole if count % self._parts else self._cut
        if count not in self._rows:
            places = sharding.addressable_devices_indices_map((count,))
            self._rows[count] = {device: range(count)[index[0]] for device, index in places.items() if index}
        rows = self._rows[count]
        if self._collate:  # It may pad, and all parts must have one shape.
            batch = self._on_host(epoch, positions)
            parts = {
                part: jax.tree.map(lambda leaf, span=part: leaf[span.start : span.stop], batch)
                for part in {*rows.values()}
            }
        else:
            parts = {part: self._on_host(epoch, positions[part.start : part.stop]) for part in {*rows.values()}}

        for name, leaf in named(next(iter(parts.values()))).items() if not self._is_checked else ():
            if leaf.dtype.kind in "OSU":
                raise UsageError(f"The batch's {name} is not numbers. Leave it out of the samples, or use collate_fn=.")
        self._is_checked = True

        def join(*pieces: Any) -> Any:
            shape = count, *pieces[0].shape[1:]
            return jax.make_array_from_single_device_arrays(shape, sharding, jax.device_put([*pieces], [*rows]))

        return jax.tree.map(join, *(parts[part] for part in rows.values()))

    def _on_host(self, epoch: int, positions: range) -> Any:
        indices = self._schedule.samples(self.length, epoch, positions)
        if self._is_arrays and not self._collate:
            return self.dataset[np.array(indices)]
        if self._schedule.sets_epoch and epoch != self._epoch and hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        self._epoch, samples = epoch, []
        with preserve_host_rng():  # So that the script's own draws stay alike on all processes.
            for at in indices:
                seed_host_rng(derive(self._schedule.seed, "sample", epoch, at))
                samples.append(self.dataset[at])
            return jax.tree.map(np.asarray, (self._collate or _stack)(samples))


def _stack(samples: list[Any]) -> Any:
    def is_numbers(node: Any) -> bool:
        return isinstance(node, list) and all(isinstance(item, int | float) for item in node)

    try:
        return jax.tree.map(lambda *leaves: np.stack(leaves), *samples, is_leaf=is_numbers)
    except ValueError as error:
        raise UsageError(f"The samples cannot be stacked: {error}. Pad them with collate_fn=.") from None
