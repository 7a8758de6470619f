"""A checkpoint's manifest: its files with their checksums, and all state that is not an array."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from dtf.errors import DtfError
from dtf.files import sha256

NAME = "manifest.json"
MISSING = "is missing"
FORMAT = "dtf-checkpoint"
VERSION = 2
#: By version, the keys that a manifest's checksum covers. Format 1's leaves out `version`.
_COVERED = {1: ("step", "shards", "state"), 2: ("version", "step", "shards", "state", "index")}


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
    #: `Index.to_json`. None in format 1, whose files hold whole tensors.
    index: Any = None

    def to_bytes(self) -> bytes:
        """The contents of the manifest's file, with its own checksum."""
        shards = {name: asdict(shard) for name, shard in self.shards.items()}
        body = {"version": VERSION, "step": self.step, "shards": shards, "state": self.state, "index": self.index}
        return json.dumps({"format": FORMAT, "sha256": _digest(body), **body}).encode() + b"\n"

    @staticmethod
    def parse(text: bytes, where: object) -> "Manifest":
        """The manifest of the checkpoint at `where`, after checking it against its checksum."""
        try:
            fields = json.loads(text)
            version = fields["version"]
            # The version whose checksum it has. It differs from `version` if that number is damaged.
            signed = next((known for known in (VERSION, 1) if _has_checksum_of(known, fields)), None)
            if fields["format"] == FORMAT and version > VERSION and signed is None:
                raise DtfError(
                    f"{where} has format version {version}, and this dtf reads up to {VERSION}. "
                    "Upgrade dtf to resume it."
                )
            if fields["format"] != FORMAT or version != signed:
                raise DamagedCheckpoint(f"{NAME} does not match its checksum")
            shards = {name: FileChecksum(**shard) for name, shard in fields["shards"].items()}
            return Manifest(fields["step"], shards, fields["state"], fields.get("index"))
        except (AttributeError, KeyError, TypeError, ValueError):
            raise DamagedCheckpoint(f"{NAME} is cut short or garbled") from None

    @staticmethod
    def read(directory: Path, *, verify: bool = True) -> "Manifest":
        """A checkpoint's manifest, after checking it and its shards: their sizes, and with `verify` their bytes."""
        manifest = Manifest.parse((directory / NAME).read_bytes(), directory)
        for name in manifest.shards:
            if problem := manifest.problem_with(directory, name, verify=verify):
                raise DamagedCheckpoint(f"{name} {problem}")
        return manifest

    def problem_with(self, directory: Path, name: str, *, verify: bool) -> str | None:
        """What is wrong with one file in `directory`, such as `MISSING`: with its size, or with `verify` its bytes."""
        path, shard = directory / name, self.shards[name]
        if path.parent != directory or not path.is_file():
            return MISSING
        if (size := path.stat().st_size) != shard.bytes:
            return f"has {size} bytes instead of {shard.bytes}"
        return "does not match its checksum" if verify and sha256(path) != shard.sha256 else None


def _has_checksum_of(version: int, fields: dict[str, Any]) -> bool:
    body = {key: version if key == "version" else fields.get(key) for key in _COVERED[version]}
    return bool(fields.get("sha256") == _digest(body))


def _digest(body: Any) -> str:
    return hashlib.sha256(json.dumps(body, allow_nan=False).encode()).hexdigest()
