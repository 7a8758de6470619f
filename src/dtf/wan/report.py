"""The JSON part of a blob of gradients or updates, with the fingerprint that shows weights that have drifted."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtf.comm.batches import raw_bytes
from dtf.metrics.values import Entry

#: A prime, so that no matrix's columns line up with the sums.
_SUMS = 61


class Fingerprint(NamedTuple):
    """A summary of an island's weights, for comparing them exactly or up to rounding."""

    #: The device, build and sharding: all that can change how an optimizer rounds.
    kind: str
    digest: str
    norm: float
    #: Sums of every 61st weight. Two islands' sums are about as far apart as their weights.
    sums: list[float]
    #: As a share of the norm.
    tolerance: float

    @staticmethod
    def take(kind: str, tensors: Iterable[Tensor]) -> "Fingerprint":
        digest, squares, tolerance = hashlib.sha256(), 0.0, 0.0
        sums = torch.zeros(_SUMS, dtype=torch.float64, device="cpu")
        for tensor in tensors:
            digest.update(raw_bytes(flat := tensor.detach().cpu().flatten()).data)
            whole = len(flat) - len(flat) % _SUMS
            sums += flat[:whole].view(-1, _SUMS).sum(0, dtype=torch.float64)
            sums[: len(flat) - whole] += flat[whole:]
            squares += float(torch.linalg.vector_norm(flat, dtype=torch.float64)) ** 2
            tolerance = max(tolerance, math.sqrt(torch.finfo(flat.dtype).eps))
        return Fingerprint(kind, digest.hexdigest(), math.sqrt(squares), sums.tolist(), tolerance)

    @staticmethod
    def parse(found: list[object]) -> "Fingerprint":
        """From a blob's JSON. Raises ValueError if that is garbled."""
        match found:
            case [str(kind), str(digest), float(norm), list(sums), float(tolerance)] if len(sums) == _SUMS:
                return Fingerprint(kind, digest, norm, list(map(float, sums)), tolerance)
        raise ValueError

    def is_near(self, other: "Fingerprint") -> bool:
        """Whether the weights differ by no more than rounding explains."""
        gaps = [ours - theirs for ours, theirs in zip(self.sums, other.sums, strict=True)]
        if not all(abs(gap) < 1e100 for gap in gaps):
            return False
        distance = math.sqrt(math.fsum(gap * gap for gap in gaps))  # math.dist rounds differently in each Python.
        return distance <= min(self.tolerance, other.tolerance) * min(self.norm, other.norm)


def drifted(fingerprints: Mapping[int, Fingerprint], *, by_digest: bool) -> set[int]:
    """The islands that differ from the majority. In a tie the first island is right."""
    groups = [
        {
            island
            for island, other in fingerprints.items()
            if own.digest == other.digest or (not by_digest and own.is_near(other))
        }
        for own in fingerprints.values()
    ]
    return set(fingerprints) - max(groups, key=len, default=set())


@dataclass
class Report:
    """What an island tells the others in a round, beside its gradients or updates."""

    #: The total weight of the losses behind the gradients.
    weight: float = 0.0
    #: For each model, a bit for each parameter that has a gradient.
    used: list[int] = field(default_factory=list)
    #: True under fp16, where a gradient that is not finite only skips the step.
    may_overflow: bool = False
    #: In samples per second.
    speed: float | None = None
    #: The island's metrics.
    entries: list[Entry] = field(default_factory=list)
    weights: Fingerprint | None = None
    wants_comparison: bool = False
    #: A checksum of the samples that a stream gave.
    mark: int | None = None

    def to_json(self) -> dict[str, Any]:
        used = [f"{mask:x}" for mask in self.used]
        return {**vars(self), "used": used, "weights": self.weights and list(self.weights)}

    @staticmethod
    def parse(found: dict[str, Any]) -> "Report":
        """From another island's JSON. If that is garbled, any exception may be raised."""
        report = Report(
            _non_negative(found["weight"]),
            [int(mask, 16) for mask in found["used"]],
            bool(found["may_overflow"]),
            None if found["speed"] is None else min(max(_non_negative(found["speed"]), 1e-6), 1e12),
            [(str(name), value, _non_negative(weight)) for name, value, weight in found["entries"]],
            found["weights"] and Fingerprint.parse(found["weights"]),
            bool(found["wants_comparison"]),
            None if found["mark"] is None else int(found["mark"]),
        )
        json.dumps(report.to_json())
        return report


def _non_negative(value: Any) -> float:
    if not 0 <= float(value) < math.inf:
        raise ValueError
    return float(value)
