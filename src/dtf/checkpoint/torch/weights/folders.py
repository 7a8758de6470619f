"""Weights in a folder of safetensors files with an index, as Transformers lays them out."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from dtf.checkpoint.format import replacing
from dtf.checkpoint.format.tensors import TensorHeader
from dtf.checkpoint.torch import tensor_file
from dtf.files import write_whole

SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FILE_BYTES = 5 * 10**9


def holds_model(folder: Path) -> bool:
    """Whether the folder has a model's weights."""
    return (folder / SINGLE).exists() or (folder / _INDEX).exists()


def files_in(source: Path) -> list[Path]:
    """The files of a folder's model; for a file, itself."""
    if not source.is_dir():
        return [source]
    if (source / SINGLE).exists() or not (source / _INDEX).exists():  # Transformers prefers the single file too.
        return [source / SINGLE]
    return sorted({source / file for file in json.loads((source / _INDEX).read_bytes())["weight_map"].values()})


def write(
    folder: Path, headers: Mapping[str, TensorHeader], tensors: Iterator[torch.Tensor], metadata: Mapping[str, str]
) -> None:
    """Replace the folder's model. `headers` and `tensors` are `in_file_order`."""
    groups: list[dict[str, TensorHeader]] = [{}]
    filled_bytes = 0
    for name, header in headers.items():
        if groups[-1] and filled_bytes + header.bytes > _FILE_BYTES:
            groups.append({})
            filled_bytes = 0
        groups[-1][name] = header
        filled_bytes += header.bytes
    numbered = {f"model-{number:05}-of-{len(groups):05}.safetensors": group for number, group in enumerate(groups, 1)}
    files = {SINGLE: groups[0]} if len(groups) == 1 else numbered
    # Aside until all are whole, so that a full disk never leaves a mix of two models.
    with replacing.staging(folder) as staged:
        for file, group in files.items():
            tensor_file.write_file(staged / file, group, tensors, metadata)
        old = [folder / SINGLE, *folder.glob("model-?????-of-?????.safetensors")]
        replacing.require_finite([staged / file for file in files], old, folder)
        moved = list(files)
        if len(files) > 1:
            where = {name: file for file, group in files.items() for name in group}
            index = {"metadata": {"total_size": sum(header.bytes for header in headers.values())}, "weight_map": where}
            write_whole(staged / _INDEX, lambda file: file.write_text(json.dumps(index, indent=1)))
            moved.append(_INDEX)
        replacing.swap(staged, moved, [folder / _INDEX, *old])
