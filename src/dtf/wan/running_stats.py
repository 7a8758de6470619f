"""Keeping a model's buffers, such as BatchNorm's statistics, equal on all islands."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dtf.comm import compat

_STATISTICS = ("running_mean", "running_var")
BufferValues = dict[str, Tensor]


class RunningStats:
    """Merges the islands' running statistics as if one process had seen all samples in order."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._versions = {name: _version(buffer) for name, buffer in self._buffers().items()}
        self._before: BufferValues = {}

    @property
    def has_any(self) -> bool:
        return bool(self._versions)

    def remember(self) -> None:
        """Keep the buffers' values from before the samples that the next round is about."""
        self._before = {name: buffer.clone() for name, buffer in self.take().items()} if self._norms() else {}

    def copy(self) -> BufferValues:
        """All buffers as they are, for `load`."""
        return {name: buffer.clone() for name, buffer in self._buffers().items()}

    def take(self) -> BufferValues:
        """The buffers to send. Constants, such as a mask, are left out."""
        of_norms = {id(buffer) for norm in self._norms().values() for buffer in norm.buffers(recurse=False)}
        return {
            name: buffer
            for name, buffer in self._buffers().items()
            if id(buffer) in of_norms or _version(buffer) != self._versions.get(name)
        }

    def check(self, sent: BufferValues) -> bool:
        """Whether another island's statistics are finite. Raises ValueError if its buffers do not fit the model."""
        own = self._buffers()
        if any(
            name not in own or (buffer.shape, buffer.dtype) != (own[name].shape, own[name].dtype)
            for name, buffer in sent.items()
        ):
            raise ValueError
        statistics = {f"{prefix}{key}" for prefix in self._norms() for key in (*_STATISTICS, "num_batches_tracked")}
        if statistics - sent.keys():
            raise ValueError
        return all(sent[name].isfinite().all() for name in statistics)

    def rewind(self) -> None:
        """Go back to the values that `remember` kept."""
        self._load(self._before)

    def merge(self, sent: Sequence[BufferValues]) -> BufferValues:
        """`sent` is in the order of the samples. Without `remember`, and for other buffers, the first island wins."""
        merged = {name: value for theirs in reversed(sent) for name, value in theirs.items()}
        for prefix, norm in self._norms().items() if self._before and sent else ():
            first = count = int(self._before[counter := f"{prefix}num_batches_tracked"])
            before = {f"{prefix}{key}": self._before[f"{prefix}{key}"].cpu().double() for key in _STATISTICS}
            now = dict(before)
            for theirs in sent:
                if (updates := int(theirs[counter]) - first) > 0:
                    # An update is linear, so what an island has added is its value less what is left of the old one.
                    if norm.momentum is None:
                        total = count + updates
                        old, new, common = count / total, (first + updates) / total, first / total
                    else:
                        old, new, common = (1 - norm.momentum) ** updates, 1, (1 - norm.momentum) ** updates
                    now = {name: old * now[name] + new * theirs[name].double() - common * before[name] for name in now}
                    count += updates
            merged |= {**now, counter: torch.tensor(count, device="cpu")}
        return merged

    def load(self, merged: BufferValues) -> None:
        """Set the buffers, and forget what was remembered."""
        self._load(merged)
        self._before, self._versions = {}, {name: _version(buffer) for name, buffer in self._buffers().items()}

    def _load(self, values: BufferValues) -> None:
        own = self._buffers() if values else {}
        for name, value in values.items():
            own[name].data.copy_(value)

    def _buffers(self) -> BufferValues:
        named = dict(self._module.named_buffers())
        layers = self._module.modules() if named else ()
        stored = {id(buffer) for layer in layers for buffer in compat.stored_buffers(layer)}
        return {name: buffer for name, buffer in named.items() if id(buffer) in stored}

    def _norms(self) -> dict[str, Any]:
        return {
            f"{name}.".lstrip("."): layer
            for name, layer in (self._module.named_modules() if self._versions else ())
            if isinstance(layer, compat.BatchNorm) and layer.running_mean is not None
        }


def _version(buffer: Tensor) -> tuple[int, int]:
    return id(buffer), compat.version(buffer)
