"""Weights in a folder of safetensors files with an index, as Transformers lays them out."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from dtf.checkpoint import tensor_file
from dtf.checkpoint.tensor_file import Entry
from dtf.store.files import write_whole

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
    folder: Path, entries: Mapping[str, Entry], tensors: Iterator[torch.Tensor], metadata: Mapping[str, str]
) -> None:
    """Replace the folder's model. `entries` and `tensors` are in the order that `tensor_file.describe` gives."""
    groups: list[dict[str, Entry]] = [{}]
    filled_bytes = 0
    for name, entry in entries.items():
        if groups[-1] and filled_bytes + entry.bytes > _FILE_BYTES:
            groups.append({})
            filled_bytes = 0
        groups[-1][name] = entry
        filled_bytes += entry.bytes
    numbered = {f"model-{number:05}-of-{len(groups):05}.safetensors": group for number, group in enumerate(groups, 1)}
    files = {SINGLE: groups[0]} if len(groups) == 1 else numbered
    folder.mkdir(parents=True, exist_ok=True)
    # Aside until all are whole, so that a full disk never leaves a mix of two models.
    try:
        for file, group in files.items():
            tensor_file.write_file(folder / f".{file}.new", group, tensors, metadata)
        for old in [folder / _INDEX, folder / SINGLE, *folder.glob("model-?????-of-?????.safetensors")]:
            if old.name not in files:
                old.unlink(missing_ok=True)
        for file in files:
            (folder / f".{file}.new").replace(folder / file)
    finally:
        for file in files:
            (folder / f".{file}.new").unlink(missing_ok=True)
    if len(files) > 1:
        where = {name: file for file, group in files.items() for name in group}
        index = {"metadata": {"total_size": sum(entry.bytes for entry in entries.values())}, "weight_map": where}
        write_whole(folder / _INDEX, lambda file: file.write_text(json.dumps(index, indent=1)))
