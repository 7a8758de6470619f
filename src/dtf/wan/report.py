"""Whether islands still have the same weights."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from dtf.comm.batches import raw_bytes

#: A prime, so that no matrix's columns line up with the sums.
_SUMS = 61


class Fingerprint(NamedTuple):
    """Of an island's weights."""

    #: All that can change how an optimizer rounds.
    kind: str
    digest: str
    norm: float
    #: Of every 61st weight. Two islands' sums are about as far apart as their weights.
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
        match found:
            case [str(kind), str(digest), float(norm), list(sums), float(tolerance)] if len(sums) == _SUMS:
                return Fingerprint(kind, digest, norm, list(map(float, sums)), tolerance)
        raise ValueError

    def is_near(self, other: "Fingerprint") -> bool:
        # Not math.dist, whose rounding differs between versions of Python.
        squares = math.fsum((a - b) * (a - b) for a, b in zip(self.sums, other.sums, strict=True) if abs(a - b) < 1e100)
        is_sound = all(abs(a - b) < 1e100 for a, b in zip(self.sums, other.sums, strict=True))
        return is_sound and math.sqrt(squares) <= min(self.tolerance, other.tolerance) * min(self.norm, other.norm)


def drifted(fingerprints: Mapping[int, Fingerprint], *, by_digest: bool) -> set[int]:
    """The islands that differ from most. In a tie the first is right."""
    groups = [
        {
            island
            for island, other in fingerprints.items()
            if it.digest == other.digest or (not by_digest and it.is_near(other))
        }
        for it in fingerprints.values()
    ]
    return set(fingerprints) - (max(groups, key=len) if groups else set())
