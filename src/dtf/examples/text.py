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

_SKIPPED_FOLDERS = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that choose the text."""
    parser.add_argument("files", nargs="*", type=Path, help="text files or folders; default: Python's standard library")
    parser.add_argument(
        "--dataset", metavar="NAME[:CONFIG]", help="a Hugging Face data set, or a folder that holds one"
    )
    parser.add_argument("--column", default="text", help="of that data set")


def from_arguments(args: argparse.Namespace) -> bytes:
    """The text that the flags of `add_arguments` choose."""
    if args.files and args.dataset:
        raise ValueError("Name either files or a --dataset.")
    return _read_dataset(args.dataset, args.column) if args.dataset else read(args.files)


def _read_dataset(name: str, column: str) -> bytes:
    """A column of a Hugging Face data set. The library downloads it once for each machine, and checks it."""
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
    return b"\n".join(cell.encode() for batch in rows.iter(10_000) for cell in batch[column] if cell)


def read(paths: Sequence[Path]) -> bytes:
    """The text of the files, and of those inside the folders, in order. With none, that of the standard library."""
    files = [file for path in paths for file in _files_in(path)] if paths else _standard_library()
    return b"\n".join(_as_utf8(file.read_bytes()) for file in files)


def _files_in(path: Path) -> list[Path]:
    if not path.exists():
        raise FileNotFoundError(f"There is no file or folder {path}.")
    if not path.is_dir():
        return [path]
    visible = (file for file in path.rglob("*") if not any(p.startswith(".") for p in file.relative_to(path).parts))
    return sorted(file for file in visible if file.is_file())


def _standard_library() -> list[Path]:
    root = Path(sysconfig.get_path("stdlib"))
    files: list[Path] = []
    for entry in sorted(entry for entry in root.iterdir() if entry.name not in _SKIPPED_FOLDERS):
        if entry.is_dir():
            files += sorted(entry.rglob("*.py"))
        elif entry.suffix == ".py":
            files.append(entry)
    # Debian's symbolic links lead into /etc.
    return [
        file for file in files if not file.is_symlink() and _SKIPPED_FOLDERS.isdisjoint(file.relative_to(root).parts)
    ]


def _as_utf8(data: bytes) -> bytes:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16", errors="replace").encode()
    return data.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")


def rows(text: bytes, context: int) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Training and held-out rows of `context` + 1 bytes. The last twentieth is held out, up to 256 KiB."""
    if len(text) < 2 * context + 1:
        raise ValueError(f"The text has {len(text)} bytes, and a context of {context} needs {2 * context + 1} or more.")
    data = np.frombuffer(bytearray(text), np.uint8)
    all_rows = np.lib.stride_tricks.sliding_window_view(data, context + 1, writeable=True)[::context]
    held_out = max(1, min(len(all_rows) // 20, 2**18 // context))
    return all_rows[:-held_out], all_rows[-held_out:]


def windows(text: bytes, context: int) -> tuple["TensorDataset", "TensorDataset"]:
    """Training and held-out data sets for torch, whose samples are pairs of (bytes, next bytes)."""
    import torch  # Here, so that the JAX example needs no torch.
    from torch.utils.data import TensorDataset

    train, held_out = map(torch.from_numpy, rows(text, context))
    return TensorDataset(train[:, :-1], train[:, 1:]), TensorDataset(held_out[:, :-1], held_out[:, 1:])


def printable(sample: bytes) -> str:
    """A sample as text, without the control characters that would steer a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", sample.decode(errors="replace"))
