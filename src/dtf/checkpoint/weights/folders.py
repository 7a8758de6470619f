"""Weights in a folder of safetensors files with an index, as Transformers lays them out."""

import json
from collections.abc import Mapping
from pathlib import Path

from dtf.checkpoint.format.tensors import TensorHeader

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
#: For a Transformers or PEFT model, a path with any other ending is a folder.
FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
_FILE_BYTES = 5 * 10**9


def is_folder(path: str, *, is_pretrained: bool) -> bool:
    """Whether to write a folder at `path`. `is_pretrained` is for a Transformers or PEFT model."""
    target = Path(path).expanduser()
    return (is_pretrained and target.suffix not in FILE_SUFFIXES) or path.endswith("/") or target.is_dir()


def holds_model(folder: Path) -> bool:
    """Whether the folder has a model's weights."""
    return (folder / SINGLE).exists() or (folder / INDEX).exists()


def files_in(source: Path) -> list[Path]:
    """The files of a folder's model; for a file, itself."""
    if not source.is_dir():
        return [source]
    if (source / SINGLE).exists() or not (source / INDEX).exists():  # Transformers prefers the single file too.
        return [source / SINGLE]
    return sorted({source / file for file in json.loads((source / INDEX).read_bytes())["weight_map"].values()})


def replaced_in(folder: Path) -> list[Path]:
    """The files of weights that a new model takes the place of. They need not exist."""
    return [folder / SINGLE, *folder.glob("model-?????-of-?????.safetensors")]


def split(headers: Mapping[str, TensorHeader]) -> dict[str, dict[str, TensorHeader]]:
    """The names of a folder's files, each with the tensors that it holds."""
    parts: list[dict[str, TensorHeader]] = [{}]
    filled_bytes = 0
    for name, header in headers.items():
        if parts[-1] and filled_bytes + header.bytes > _FILE_BYTES:
            parts.append({})
            filled_bytes = 0
        parts[-1][name] = header
        filled_bytes += header.bytes
    if len(parts) == 1:
        return {SINGLE: parts[0]}
    return {f"model-{number:05}-of-{len(parts):05}.safetensors": part for number, part in enumerate(parts, 1)}


def index_text(files: Mapping[str, Mapping[str, TensorHeader]]) -> str:
    """The contents of INDEX."""
    total_bytes = sum(header.bytes for headers in files.values() for header in headers.values())
    where = {name: file for file, headers in files.items() for name in headers}
    return json.dumps({"metadata": {"total_size": total_bytes}, "weight_map": where}, indent=1)
