"""Text as bytes: the user's files, a Hugging Face data set, or Python's own standard library."""

import argparse
import codecs
import re
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch.utils.data import TensorDataset

_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="*", type=Path, help="text files or folders; default: Python's standard library")
    parser.add_argument(
        "--dataset", metavar="NAME[:CONFIG]", help="a Hugging Face data set, or a folder that holds one"
    )
    parser.add_argument("--column", default="text", help="of that data set")


def chosen(args: argparse.Namespace) -> bytes:
    if args.files and args.dataset:
        raise ValueError("Name either files or a --dataset.")
    return _read_dataset(args.dataset, args.column) if args.dataset else read(args.files)


def _read_dataset(name: str, column: str) -> bytes:
    """The library downloads it once for each machine, shows its progress and checks it."""
    try:
        import datasets
    except ImportError:
        raise ValueError("--dataset needs Hugging Face's library: pip install datasets") from None
    path, _, config = name.partition(":")
    try:
        rows = datasets.load_dataset(path, config or None, split="train")
    except Exception as error:  # It has many kinds, and passes on those of its HTTP client.
        raise OSError(
            f"Cannot get the data set {name}: {str(error).rstrip('.')}. With no network, put its JSON, Parquet, CSV or "
            "text files in a folder, and give that as --dataset."
        ) from None
    if getattr(rows.features.get(column), "dtype", None) not in ("string", "large_string"):
        raise ValueError(f"{name} has no column of text called {column!r}. --column takes one of {rows.column_names}.")
    return b"\n".join(it.encode() for batch in rows.iter(10_000) for it in batch[column] if it)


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


def rows(text: bytes, context: int) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Training and held-out rows of `context` + 1 bytes. The last twentieth is held out, up to 256 KiB."""
    if len(text) < 2 * context + 1:
        raise ValueError(f"The text has {len(text)} bytes, and a context of {context} needs {2 * context + 1} or more.")
    data = np.frombuffer(bytearray(text), np.uint8)
    every = np.lib.stride_tricks.sliding_window_view(data, context + 1, writeable=True)[::context]
    held_out = max(1, min(len(every) // 20, 2**18 // context))
    return every[:-held_out], every[-held_out:]


def windows(text: bytes, context: int) -> tuple["TensorDataset", "TensorDataset"]:
    """The same for torch, as pairs of (bytes, next bytes)."""
    import torch

    train, held_out = (
        torch.utils.data.TensorDataset(it[:, :-1], it[:, 1:]) for it in map(torch.from_numpy, rows(text, context))
    )
    return train, held_out


def shown(sample: bytes) -> str:
    """With no orders for the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", sample.decode(errors="replace"))
