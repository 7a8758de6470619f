"""Weights by their name on the Hugging Face hub."""

import re
from pathlib import Path

from dtf.errors import DtfError

#: Repositories often hold the same weights in other formats too.
_FILES = ["model*.safetensors", "model.safetensors.index.json", "adapter_model.safetensors", "adapter_config.json"]


def folder_of(name: str) -> str:
    """`name` if it is a local path, and else the folder in the hub's cache, after downloading what that lacks."""
    if Path(name).exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        return name
    import huggingface_hub

    try:
        return str(huggingface_hub.snapshot_download(name, allow_patterns=_FILES))
    except Exception as error:  # Its HTTP client's errors have no common base with its own.
        raise DtfError(
            f"Cannot read {name}: there is no such file or folder, and the Hugging Face hub gave no model of that "
            f"name. {error}"
        ) from None
