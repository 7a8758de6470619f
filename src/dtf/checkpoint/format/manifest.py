"""A checkpoint's manifest: its files with their checksums, and all state that is not an array."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from dtf.errors import DtfError
from dtf.files import sha256, write_whole

NAME = "manifest.json"
FORMAT = "dtf-checkpoint"
VERSION = 1
#: What one flipped bit can make of the digit 1. Format 1's checksum leaves out `version`, and a later format's must
#: cover it, so a manifest with one of these and format 1's checksum is a damaged one of format 1.
_FLIPPED_VERSIONS = (3, 5, 9)


class DamagedCheckpoint(DtfError):
    """A checkpoint whose files are not what was written."""


@dataclass(frozen=True)
class FileChecksum:
    """The size and the hash of one file of a checkpoint."""

    bytes: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    """The index of a checkpoint. It is written last, so a folder that has one is finished."""

    step: int
    shards: dict[str, FileChecksum]
    state: Any

    def write(self, directory: Path) -> None:
        """Write the manifest into a checkpoint's folder, atomically and with its own checksum."""
        shards = {name: asdict(shard) for name, shard in self.shards.items()}
        body = {"step": self.step, "shards": shards, "state": self.state}
        text = json.dumps({"format": FORMAT, "version": VERSION, "sha256": _digest(body), **body}, indent=1)
        write_whole(directory / NAME, lambda path: path.write_text(text + "\n"))

    @staticmethod
    def parse(text: bytes, where: object) -> "Manifest":
        """The manifest of the checkpoint at `where`, after checking it against its checksum."""
        try:
            fields = json.loads(text)
            body = {key: fields.get(key) for key in ("step", "shards", "state")}
            version, is_intact = fields["version"], fields.get("sha256") == _digest(body)
            if fields["format"] == FORMAT and version > VERSION and not (is_intact and version in _FLIPPED_VERSIONS):
                raise DtfError(
                    f"{where} has format version {version}, and this dtf reads up to {VERSION}. "
                    "Upgrade dtf to resume it."
                )
            if fields["format"] != FORMAT or version != VERSION or not is_intact:
                raise DamagedCheckpoint(f"{NAME} does not match its checksum")
            shards = {name: FileChecksum(**shard) for name, shard in body["shards"].items()}
            return Manifest(body["step"], shards, body["state"])
        except (AttributeError, KeyError, TypeError, ValueError):
            raise DamagedCheckpoint(f"{NAME} is cut short or garbled") from None

    @staticmethod
    def read(directory: Path, *, verify: bool = True) -> "Manifest":
        """A checkpoint's manifest, after checking it and its shards: their sizes, and with `verify` their bytes."""
        manifest = Manifest.parse((directory / NAME).read_bytes(), directory)
        for name, shard in manifest.shards.items():
            path = directory / name
            if path.parent != directory or not path.is_file():
                raise DamagedCheckpoint(f"{name} is missing")
            if (size := path.stat().st_size) != shard.bytes:
                raise DamagedCheckpoint(f"{name} has {size} bytes instead of {shard.bytes}")
            if verify and sha256(path) != shard.sha256:
                raise DamagedCheckpoint(f"{name} does not match its checksum")
        return manifest


def _digest(body: Any) -> str:
    return hashlib.sha256(json.dumps(body, allow_nan=False).encode()).hexdigest()
