"""Text as bytes: the user's files, or Python's own standard library."""

import codecs
import sysconfig
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}


def read(paths: Sequence[Path]) -> bytes:
    """The files, and those inside the folders, in order. With none, the standard library."""
    files: list[Path] = []
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"There is no file or folder {path}.")
        inside = (file for file in path.rglob("*") if not any(p.startswith(".") for p in file.relative_to(path).parts))
        files += sorted(file for file in inside if file.is_file()) if path.is_dir() else [path]
    if not paths:
        root = Path(sysconfig.get_path("stdlib"))
        for entry in sorted(entry for entry in root.iterdir() if entry.name not in _NOT_THE_LIBRARY):
            found = sorted(entry.rglob("*.py")) if entry.is_dir() else [entry] if entry.suffix == ".py" else []
            found = [file for file in found if not file.is_symlink()]  # Debian's lead into /etc.
            files += [file for file in found if _NOT_THE_LIBRARY.isdisjoint(file.relative_to(root).parts)]
    return b"\n".join(_as_utf8(file.read_bytes()) for file in files)


def _as_utf8(data: bytes) -> bytes:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16", errors="replace").encode()
    return data.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")


def windows(text: bytes, context: int) -> tuple[TensorDataset, TensorDataset]:
    """Training and held-out pairs of (bytes, next bytes). The last twentieth is held out, up to 256 KiB."""
    if len(text) < 2 * context + 1:
        raise ValueError(f"The text has {len(text)} bytes, and a context of {context} needs {2 * context + 1} or more.")
    rows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, context + 1, context)
    held_out = max(1, min(len(rows) // 20, 2**18 // context))
    train, test = rows[:-held_out], rows[-held_out:]
    return TensorDataset(train[:, :-1], train[:, 1:]), TensorDataset(test[:, :-1], test[:, 1:])
