"""A checkpoint's manifest: its files with their checksums, and all state that is not an array."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from dtf.errors import DtfError
from dtf.store.files import sha256, write_whole

NAME = "manifest.json"
FORMAT = "dtf-checkpoint"
VERSION = 1


class DamagedCheckpoint(DtfError):
    """A checkpoint whose files are not what was written."""


@dataclass(frozen=True)
class Shard:
    bytes: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    step: int
    shards: dict[str, Shard]
    state: Any

    def write(self, directory: Path) -> None:
        body = {
            "step": self.step,
            "shards": {k: asdict(v) for k, v in self.shards.items()},
            "state": self.state,
        }
        text = json.dumps({"format": FORMAT, "version": VERSION, "sha256": _digest(body), **body}, indent=1)
        write_whole(directory / NAME, lambda path: path.write_text(text + "\n"))

    @staticmethod
    def read(directory: Path, *, verify: bool = True) -> "Manifest":
        """A checkpoint's manifest, after checking it and its shards: their sizes, and with `verify` their bytes."""
        try:
            fields = json.loads((directory / NAME).read_bytes())
            if fields["format"] == FORMAT and fields["version"] > VERSION:
                raise DtfError(
                    f"{directory} has format version {fields['version']}, and this dtf reads up to "
                    f"{VERSION}. Upgrade dtf to resume it."
                )
            body = {key: fields[key] for key in ("step", "shards", "state")}
            if fields["format"] != FORMAT or fields["sha256"] != _digest(body):
                raise DamagedCheckpoint(f"{NAME} does not match its checksum")
            shards = {name: Shard(**shard) for name, shard in body["shards"].items()}
        except (AttributeError, KeyError, TypeError, ValueError):
            raise DamagedCheckpoint(f"{NAME} is cut short or garbled") from None
        for name, shard in shards.items():
            path = directory / name
            if path.parent != directory or not path.is_file():
                raise DamagedCheckpoint(f"{name} is missing")
            if (size := path.stat().st_size) != shard.bytes:
                raise DamagedCheckpoint(f"{name} has {size} bytes instead of {shard.bytes}")
            if verify and sha256(path) != shard.sha256:
                raise DamagedCheckpoint(f"{name} does not match its checksum")
        return Manifest(body["step"], shards, body["state"])


def _digest(body: Any) -> str:
    return hashlib.sha256(json.dumps(body, allow_nan=False).encode()).hexdigest()
