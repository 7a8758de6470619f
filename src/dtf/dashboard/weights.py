"""The model in a checkpoint as one plain safetensors file, which is put together while it is downloaded."""

from collections.abc import Iterator
from pathlib import Path

from dtf.checkpoint.format import tensors
from dtf.checkpoint.inspection import Source
from dtf.checkpoint.weights.export import StoredModel
from dtf.dashboard.downloads import StoredFile
from dtf.errors import DtfError
from dtf.rpc.http_server import ApiError


def weights_in(checkpoint: Path) -> StoredFile:
    """The first model, under the names of its `state_dict`. This reads the model's files once, to verify them."""
    try:
        model = StoredModel(Source(checkpoint), checkpoint, "0")
    except (DtfError, OSError) as error:
        raise ApiError(409, f"The model cannot be read from {checkpoint.name}: {error}") from None
    headers = tensors.in_file_order(model.headers)
    beginning = tensors.beginning(headers, tensors.weights_metadata())

    def read() -> Iterator[bytes]:
        yield beginning
        yield from (array.tobytes() for array in model.read([*headers]))

    return StoredFile(len(beginning) + sum(header.bytes for header in headers.values()), read)
