"""What an island says beside its gradients or updates."""

import json
import math
from dataclasses import dataclass, field
from typing import Any

from dtf.metrics.values import Entry
from dtf.rounds.drift import Fingerprint


@dataclass
class Note:
    #: What its gradients are a mean of.
    weight: float = 0.0
    #: For each model, a bit for each parameter that has a gradient.
    used: list[int] = field(default_factory=list)
    #: Under fp16, where a gradient that is not finite only skips the step.
    may_overflow: bool = False
    speed: float | None = None
    entries: list[Entry] = field(default_factory=list)
    weights: Fingerprint | None = None
    wants_comparison: bool = False
    #: Of the samples that a stream gave.
    mark: int | None = None

    def to_json(self) -> dict[str, Any]:
        return {
            **vars(self),
            "used": [f"{mask:x}" for mask in self.used],
            "weights": self.weights and list(self.weights),
        }

    @staticmethod
    def parse(found: dict[str, Any]) -> "Note":
        """Raises whatever comes of one that is garbled."""
        note = Note(
            _amount(found["weight"]),
            [int(mask, 16) for mask in found["used"]],
            bool(found["may_overflow"]),
            None if found["speed"] is None else min(max(_amount(found["speed"]), 1e-6), 1e12),
            [(str(name), value, _amount(weight)) for name, value, weight in found["entries"]],
            found["weights"] and Fingerprint.parse(found["weights"]),
            bool(found["wants_comparison"]),
            None if found["mark"] is None else int(found["mark"]),
        )
        json.dumps(note.to_json())
        return note


def _amount(value: Any) -> float:
    if not 0 <= float(value) < math.inf:
        raise ValueError
    return float(value)
