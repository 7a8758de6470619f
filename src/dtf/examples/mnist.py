"""Finds, downloads and reads MNIST (LeCun, Cortes and Burges), or Fashion-MNIST in its place."""

import fcntl
import gzip
import hashlib
import http.client
import os
import struct
import urllib.request
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Literal

import torch
from rich.console import Console
from rich.progress import Progress

from dtf.log import terminal_columns

MIRROR = "https://ossci-datasets.s3.amazonaws.com/mnist"
#: Where Debian's dataset-fashion-mnist puts Fashion-MNIST (Zalando Research), which has the same format.
FASHION = Path("/usr/share/datasets/fashion-mnist")
MD5 = {
    "train-images-idx3-ubyte": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte": "d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte": "9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte": "ec29112dd5afa0611ce80d1b7f02629c",
}


class Unavailable(FileNotFoundError):
    """MNIST is not on this machine, and cannot be downloaded."""


def find(folder: Path | None, offline: bool) -> tuple[str, Path]:
    """The data's description and its folder: the one named, the cache, a download, or else Fashion-MNIST's."""
    if folder is not None:
        return f"the images in {folder}", folder
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dtf" / "mnist"
    if all(_find_file(cache, name) for name in MD5):
        return f"MNIST, from {cache}", cache
    problem = "offline" if offline or os.environ.get("DTF_OFFLINE") == "1" else _download(cache)
    if problem is None:
        return f"MNIST, downloaded to {cache}", cache
    if all(_find_file(FASHION, name) for name in MD5):
        return f"Fashion-MNIST, as MNIST is out of reach ({problem})", FASHION
    raise Unavailable(
        f"MNIST is out of reach ({problem}). Put {', '.join(f'{name}.gz' for name in MD5)} from {MIRROR} in {cache}, "
        "or name their folder with --data."
    )


def read(folder: Path, part: Literal["train", "t10k"] = "train") -> tuple[torch.Tensor, torch.Tensor]:
    """The images of the training or the test set, as rows of bytes, and their labels."""
    images, labels = (_read_idx(folder, name) for name in MD5 if name.startswith(part))
    if len(images) != len(labels):
        raise ValueError(f"{folder} has {len(images)} images but {len(labels)} labels. Download both again.")
    return images.flatten(1), labels.long()


def _find_file(folder: Path, name: str) -> Path | None:
    # As it is downloaded, as Windows unpacks it, and as torchvision keeps it.
    names = (f"{name}.gz", name, name.replace("-idx", ".idx"))
    paths = (folder / inner / each for inner in ("", "raw", "MNIST/raw") for each in names)
    return next((path for path in paths if path.is_file()), None)


def _read_idx(folder: Path, name: str) -> torch.Tensor:
    path = _find_file(folder, name)
    if path is None:
        raise FileNotFoundError(f"{folder} has no {name} or {name}.gz. Name the folder with MNIST's files.")
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        shape = struct.unpack_from(f">{data[3]}I", data, 4)
        return torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=4 + 4 * len(shape)).view(shape)
    except (EOFError, IndexError, RuntimeError, ValueError, gzip.BadGzipFile, struct.error, zlib.error):
        raise ValueError(f"{path} is cut short or is not in MNIST's format. Delete it, and get it again.") from None


def _download(cache: Path) -> str | None:
    """Downloads the files that the cache lacks. Returns what went wrong, if anything did."""
    mirror = os.environ.get("DTF_MNIST_URL", MIRROR).rstrip("/")
    columns = terminal_columns()  # It knows of the terminal under dtf launch too, where stderr is a pipe.
    console = Console(stderr=True, force_terminal=bool(columns), width=columns)
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / ".lock").open("a") as lock, Progress(console=console, transient=True) as progress:
            with suppress(OSError):  # Some cluster file systems have no locks.
                fcntl.flock(lock, fcntl.LOCK_EX)
            for name in [name for name in MD5 if not _find_file(cache, name)]:
                with urllib.request.urlopen(f"{mirror}/{name}.gz", timeout=10) as response:
                    bar, data = progress.add_task(name, total=response.length), b""
                    while len(data) < 1 << 26 and (piece := response.read(1 << 18)):
                        data += piece
                        progress.update(bar, completed=len(data))
                if hashlib.md5(data, usedforsecurity=False).hexdigest() != MD5[name]:
                    return f"{mirror}/{name}.gz has the wrong checksum"
                partial = cache / f"{name}.{os.getpid()}"
                partial.write_bytes(data)
                partial.replace(cache / f"{name}.gz")
    except (OSError, ValueError, http.client.HTTPException) as error:
        return str(error)
    return None
