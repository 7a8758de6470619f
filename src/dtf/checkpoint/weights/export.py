"""`dtf checkpoint export`: one model of a checkpoint, as `dtf.save` would have written it."""

import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dtf.checkpoint import inspection
from dtf.checkpoint.format import slices, tensors
from dtf.checkpoint.format.index import Index
from dtf.checkpoint.format.manifest import NAME, DamagedCheckpoint, Manifest
from dtf.checkpoint.format.shard_spec import ShardSpec
from dtf.checkpoint.format.tensors import TensorHeader
from dtf.checkpoint.shares.plan import FROZEN
from dtf.checkpoint.shares.together import in_threads
from dtf.checkpoint.weights import folders
from dtf.checkpoint.weights.output import Filler, Output, filling, unchanged
from dtf.cluster.hosts import list_some
from dtf.errors import DtfError, UsageError
from dtf.log import get_logger
from dtf.rundir import was_url

#: In a checkpoint's state: by the name that `--model` takes, JSON text that describes a Transformers or PEFT model.
CONFIGS = "model configs"
#: What one thread copies at a time, unless a single row is larger.
_BLOCK_BYTES = 1 << 25

log = get_logger()


def export(place: str, path: str, model: str) -> int:
    """Write one model of the newest checkpoint in which it is whole, and return that checkpoint's step."""
    target = Path(path).expanduser()
    if was_url(target):
        raise UsageError("The weights can only be exported to a local file or folder. Give -o a path, not a URL.")
    if (target.resolve().parent / NAME).exists() or (target / NAME).exists():
        raise UsageError(f"{target} is inside a checkpoint, which it could damage. Name a place outside.")
    with inspection.opened(place) as source:
        stored = _newest(source, model)
        for output in _outputs(stored, path):
            with output.staging() as staged:
                with filling(output, staged, output.files, scans=bool(output.old_files())) as filler:
                    in_threads(list(_copies(output, stored, filler)))
                    filler.put_groups([group for group in output.groups if group.convert], stored)
                output.commit(staged, filler.not_finite)
    return stored.step


class StoredModel:
    """One model in a checkpoint. It implements `WholeTensors`, and uses only the files that hold that model."""

    def __init__(self, source: inspection.Source, folder: Path, model: str) -> None:
        """Fetch and verify those files. Raises DamagedCheckpoint if one is not as it was written."""
        self._source, self._folder, self.label = source, folder, source.label_of(folder)
        self._manifest = manifest = Manifest.parse((folder / NAME).read_bytes(), self.label)
        values, aliases = manifest.state["values"], manifest.state["aliases"]
        self.step = manifest.step
        self.config: str | None = values.get(CONFIGS, {}).get(model)
        #: For each of the model's names, the name in the checkpoint's files.
        self._stored_as = {name: aliases.get(node, node) for name, node in self._nodes(values, model).items()}
        self._files: list[str] = []
        self._index = self._fetch_format_2() if manifest.index else self._fetch_format_1()
        self.headers: Mapping[str, TensorHeader] = {
            name: self._index.headers[stored] for name, stored in self._stored_as.items()
        }

    def tied_names(self) -> dict[str, str]:
        """For each further name of a tied parameter, its first name."""
        first: dict[str, str] = {}
        return {
            name: first[stored] for name, stored in self._stored_as.items() if first.setdefault(stored, name) != name
        }

    def frozen_names(self) -> set[str]:
        """The parameters that did not require gradients."""
        frozen = {name for file in self._files if file.startswith(FROZEN) for name in self._names_in(self._index, file)}
        return {name for name, stored in self._stored_as.items() if stored in frozen}

    def find_nan(self) -> str | None:
        """Name a tensor with NaN, if the checkpoint was not checked when it was written."""
        return inspection.find_nan(self._folder, self._manifest, self._files)

    def read(self, names: Sequence[str]) -> Generator[slices.Bytes, None, None]:
        """These tensors, one at a time."""
        for name in names:
            yield self.read_piece(name, ShardSpec.whole(self.headers[name].shape))

    def read_piece(self, name: str, spec: ShardSpec) -> slices.Bytes:
        """A piece of a tensor. Any thread may call it."""
        array = np.empty((*spec.local_shape, self.headers[name].item_bytes), np.uint8)
        try:
            for block, box in self._index.slices(self._stored_as[name], spec, self._manifest.shards):
                with (self._folder / block.file).open("rb") as file:
                    slices.fill(array, box, partial(slices.read, file, block))
        except OSError as error:
            raise DtfError(f"Cannot read {self.label}: {error}. If its job has just deleted it, try again.") from None
        return array

    def _nodes(self, values: Mapping[str, Any], model: str) -> dict[str, str]:
        models = {str(number): nodes for number, nodes in enumerate(values["model"])} | values["modules"]
        if model not in models:
            raise UsageError(f"{self._folder.name} has no model {model!r}. --model takes {', '.join(models)}.")
        for name, node in models[model].items():
            if not isinstance(node, dict) or node.get("$") != "tensor":
                raise DtfError(f"{name} is not a tensor, so safetensors cannot hold it. Resume with a Checkpointer.")
        return {name: node["name"] for name, node in models[model].items()}

    def _fetch_format_2(self) -> Index:
        index, wanted = Index.from_json(self._manifest.index), set(self._stored_as.values())
        self._fetch([file for file in index.files if not wanted.isdisjoint(self._names_in(index, file))])
        return index

    def _fetch_format_1(self) -> Index:
        """Only its files say what they hold. Each is named after a section of the state, which its names begin with."""
        wanted = set(self._stored_as.values())
        sections = {FROZEN, *(name.partition("/")[0] for name in wanted)}
        likely = [file for file in self._manifest.shards if Path(file).stem in sections]
        for files in (likely, [file for file in self._manifest.shards if file not in likely]):
            self._fetch(files)
            index = Index.of_whole_tensors({file: tensors.headers_in(self._folder / file) for file in self._files})
            if wanted <= index.headers.keys():
                break
        return index

    def _fetch(self, files: list[str]) -> None:
        self._source.fetch(self._folder, files)
        if elsewhere := inspection.files_on_other_hosts(self._folder, self._manifest, files, verify=True):
            hosts = list_some(sorted({host for kept_on in elsewhere for host in kept_on}))
            raise DtfError(
                f"{self.label} is not whole: {len(elsewhere)} of the model's {len(files)} files are not here, but were "
                f"kept on {hosts}. Copy them into this folder first."
            )
        self._files += files

    @staticmethod
    def _names_in(index: Index, file: str) -> Iterator[str]:
        return (name for group, _ in index.files[file].pieces for name in index.groups[group].names)


def _newest(source: inspection.Source, model: str) -> StoredModel:
    """Any problem but damage is an error: that checkpoint may well be whole, and an older one would pass for it."""

    def open_model(folder: Path) -> StoredModel | None:
        source.begin(folder)
        try:
            if (folder / NAME).exists():
                return StoredModel(source, folder, model)
            log.warning("%s is unfinished: %s.", source.label_of(folder), inspection.UNFINISHED)
        except DamagedCheckpoint as error:
            log.warning("%s is damaged: %s.", source.label_of(folder), error)
        except OSError as error:
            raise DtfError(f"Cannot read {source.label_of(folder)}: {error}.") from None
        return None

    not_finite = []
    for folder in reversed(source.folders()):
        if stored := open_model(folder):
            if not (problem := stored.find_nan()):
                return stored
            not_finite.append(folder)
            log.warning("%s is not finite: %s.", stored.label, problem)
    if not_finite and (stored := open_model(not_finite[0])):  # The model may have been built with NaN in a buffer.
        return stored
    raise DtfError(f"No checkpoint in {source.label} is whole. Restore one from a copy.")


def _outputs(stored: StoredModel, path: str) -> list[Output]:
    target, metadata = Path(path).expanduser(), tensors.weights_metadata()
    if not folders.is_folder(path, is_pretrained=stored.config is not None):
        return [Output(target, unchanged(stored.headers), metadata)]
    if stored.config is None:
        log.warning("%s has no Transformers config for this model, so %s gets only the weights.", stored.label, target)
        copies = stored.tied_names()
        headers = {name: header for name, header in stored.headers.items() if name not in copies}
        return [Output(target, unchanged(headers), metadata, is_folder=True)]
    try:
        from dtf.checkpoint.torch.weights import rebuilding

        return rebuilding.outputs(stored, target)
    except ImportError as error:
        raise DtfError(
            f"To export this model as a folder, dtf needs torch and Transformers, and PEFT for an adapter ({error}). "
            "Install them, or give -o a name that ends in .safetensors."
        ) from None


def _copies(output: Output, stored: StoredModel, filler: Filler) -> Iterator[Callable[[], None]]:
    """An action for each block of rows of the tensors that need no conversion."""

    def copy(name: str, source: str, spec: ShardSpec, start: int) -> None:
        filler.put(name, stored.read_piece(source, spec), start)

    for sources, results, convert in output.groups:
        for name, header in results.items() if convert is None else ():
            whole = ShardSpec.whole(header.shape)
            if header.bytes <= _BLOCK_BYTES:
                yield partial(copy, name, sources[0], whole, 0)
                continue
            row_bytes = math.prod(header.shape[1:]) * header.item_bytes
            rows = max(1, _BLOCK_BYTES // row_bytes)
            for first in range(0, header.shape[0], rows):
                yield partial(copy, name, sources[0], whole.narrowed(0, [(first, first + rows)]), first * row_bytes)
