"""A model's buffers in a round. Running statistics are merged as if one process had seen the samples in order."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dtf.comm import compat

_STATISTICS = ("running_mean", "running_var")
Sent = dict[str, Tensor]


class Statistics:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._marks = {name: _mark(buffer) for name, buffer in self._buffers().items()}
        self._before: Sent = {}

    @property
    def has_any(self) -> bool:
        return bool(self._marks)

    def remember(self) -> None:
        """Before the samples that the next round is about."""
        self._before = {name: it.clone() for name, it in self._changing().items()} if self._norms() else {}

    def copy(self) -> Sent:
        """All buffers as they are, for `load`."""
        return {name: buffer.clone() for name, buffer in self._buffers().items()}

    def take(self) -> Sent:
        """Constants, such as a mask, stay at home."""
        return self._changing()

    def check(self, sent: Sent) -> bool:
        """Whether its values are finite. Raises ValueError if they do not fit."""
        own = self._buffers()
        if any(
            name not in own or (it.shape, it.dtype) != (own[name].shape, own[name].dtype) for name, it in sent.items()
        ):
            raise ValueError
        statistics = {f"{prefix}{key}" for prefix in self._norms() for key in (*_STATISTICS, "num_batches_tracked")}
        if statistics - sent.keys():
            raise ValueError
        return all(sent[name].isfinite().all() for name in statistics)

    def rewind(self) -> None:
        self._load(self._before)

    def merge(self, sent: Sequence[Sent]) -> Sent:
        """`sent` is in the order of the samples. Without `remember`, and for other buffers, the first counts."""
        merged = {name: value for it in reversed(sent) for name, value in it.items()}
        for prefix, norm in self._norms().items() if self._before and sent else ():
            first = count = int(self._before[counter := f"{prefix}num_batches_tracked"])
            before = {f"{prefix}{key}": self._before[f"{prefix}{key}"].cpu().double() for key in _STATISTICS}
            now = dict(before)
            for it in sent:
                if (updates := int(it[counter]) - first) > 0:
                    # An update is linear, so what an island has added is its value less what is left of the old one.
                    if norm.momentum is None:
                        total = count + updates
                        old, theirs, common = count / total, (first + updates) / total, first / total
                    else:
                        old, theirs, common = (1 - norm.momentum) ** updates, 1, (1 - norm.momentum) ** updates
                    now = {name: old * now[name] + theirs * it[name].double() - common * before[name] for name in now}
                    count += updates
            merged |= {**now, counter: torch.tensor(count, device="cpu")}
        return merged

    def load(self, merged: Sent) -> None:
        self._load(merged)
        self._before, self._marks = {}, {name: _mark(buffer) for name, buffer in self._buffers().items()}

    def _load(self, values: Sent) -> None:
        own = self._buffers() if values else {}
        for name, value in values.items():
            own[name].data.copy_(value)

    def _changing(self) -> Sent:
        of_norms = {id(buffer) for norm in self._norms().values() for buffer in norm.buffers(recurse=False)}
        return {
            name: it for name, it in self._buffers().items() if id(it) in of_norms or _mark(it) != self._marks.get(name)
        }

    def _buffers(self) -> Sent:
        named = dict(self._module.named_buffers())
        stored = {id(it) for layer in self._module.modules() for it in compat.stored_buffers(layer)} if named else ()
        return {name: buffer for name, buffer in named.items() if id(buffer) in stored}

    def _norms(self) -> dict[str, Any]:
        return {
            f"{name}.".lstrip("."): layer
            for name, layer in (self._module.named_modules() if self._marks else ())
            if isinstance(layer, compat.BatchNorm) and layer.running_mean is not None
        }


def _mark(buffer: Tensor) -> tuple[int, int]:
    return id(buffer), compat.version(buffer)
