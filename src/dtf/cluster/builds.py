"""Telling apart two installs of dtf that have one version number, as two commits of a checkout do."""

import zlib
from pathlib import Path

from dtf import __version__


def build_of(*packages: str) -> str:
    """The version, with a checksum of those packages' source, or of all."""
    root, checksum = Path(__file__).parents[1], 0
    for path in sorted(path for name in packages or ["."] for path in (root / name).rglob("*.py")):
        if not any(part.startswith(".") for part in path.relative_to(root).parts):  # Editors leave those.
            checksum = zlib.crc32(path.read_bytes(), checksum)
    scope = " of " + " and ".join(f"dtf.{name}" for name in packages) if packages else ""
    return f"{__version__} (build {checksum:08x}{scope})"
