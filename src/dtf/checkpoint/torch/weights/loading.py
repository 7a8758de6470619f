"""Reads a file or folder of weights under a module's names, and gives each rank its pieces."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dtf.checkpoint.format.tensors import TensorHeader
from dtf.checkpoint.shares.together import on_all_ranks
from dtf.checkpoint.torch import names, pieces, tensor_file
from dtf.checkpoint.torch.transfer import scatter
from dtf.checkpoint.torch.weights import adapters, pretrained, whole
from dtf.checkpoint.weights import folders, reading
from dtf.comm import compat
from dtf.comm.world import island
from dtf.compress import nf4
from dtf.errors import DtfError
from dtf.rpc import control

_WHAT = "dtf.load"
#: So many ranks convert at once, each with a whole group of tensors in memory. They are spread over the job.
_MOST_CONVERTERS = 8


class Source:
    """A file or folder, with its tensors under the module's names."""

    def __init__(self, module: nn.Module, path: Path) -> None:
        self._module, self._path, self._reader = module, path, tensor_file.Reader()
        self._conversion: pretrained.Conversion | None = None
        #: For each of the module's names, the name in the file or, after a conversion, in the base model.
        self._names: dict[str, str] = {}
        #: The module's names of the weights that are quantised as they are read.
        self._to_pack: set[str] = set()
        self._opened: str | None = None

    def open(self) -> list[Any]:
        """The headers of its tensors, those of the tensors which it need not have, and whether it may lack any."""
        module, reader = self._module, self._reader
        with tensor_file.reading(self._path):
            self._opened = self._identity()
            for file in folders.files_in(self._path):
                reader.add(file)
        stored, optional = reader.headers, {}
        is_base = adapters.has_adapters(module) and not adapters.holds_own_state(module, stored)
        own_names: dict[str, str] = {}
        if is_base or pretrained.is_model(module):
            target = whole.unsplit_copy(module)
            live = target.state_dict(keep_vars=True)
            target = adapters.without_adapters(target) if is_base else target
            by_id = {id(tensor): name for name, tensor in live.items()}
            wanted = target.state_dict(keep_vars=True)
            own_names = {name: by_id[id(tensor)] for name, tensor in wanted.items()} if is_base else {}
            if pretrained.is_model(target):
                self._conversion = pretrained.conversion_to_load(target, stored, reader.metadata, self._path)
                stored = self._conversion.headers
                wanted = {name: wanted[name] for name in wanted.keys() - pretrained.never_stored(target)}
            required = set(map(id, wanted.values()))
            optional = {
                name: tensor_file.header_of(tensor.dtype, tensor.shape)
                for name, tensor in live.items()
                if id(tensor) not in required
            }
        self._names = {own_names.get(name, compat.uncompiled_name(name)): name for name in stored}
        held = {name: stored[theirs] for name, theirs in self._names.items()}
        held |= self._packed_headers(held)
        return [held, optional, reader.metadata.get("dtf_contents") == "trainable"]

    def tensors(self, headers: Mapping[str, TensorHeader]) -> Iterator[tuple[str, torch.Tensor]]:
        """On all ranks together, after rank 0's `open`: this rank's pieces, in the form that `scatter` gives."""
        wanted = names.pieces_wanted(self._module)
        # Where every rank needs everything, one read and a broadcast spare the file system.
        if not (pieces.is_split(self._module) and self._open_everywhere()):
            yield from scatter(headers, self._read, wanted)
            return
        groups: dict[str, dict[str, TensorHeader]] = {}
        for name, header in headers.items():
            if self._stored_name(name) is None:
                first = self._conversion.group_of(self._names[name]).sources[0] if self._conversion else name
                groups.setdefault(first, {})[name] = header
        yield from self._converted(list(groups.values()), wanted)
        yield from self._sliced(headers, wanted)

    def _identity(self) -> str:
        """It includes what decides whether the names are converted."""
        has_config = self._path.is_dir() or (self._path.parent / pretrained.CONFIG).exists()
        return f"{reading.identity(folders.files_in(self._path))} {has_config}"

    def _open_everywhere(self) -> bool:
        """Open the files on every rank, if every rank has those that rank 0 has opened."""
        job, own = control.current(), self._opened
        if job.rank != 0:
            with suppress(OSError, ValueError, KeyError):
                own = self._identity()
        if not job.gather_and_broadcast(_WHAT, own, lambda sent: len(set(sent)) == 1):
            return False

        def open_here() -> None:
            if job.rank != 0:
                self.open()
                self._opened = own

        on_all_ranks(job, _WHAT, open_here)
        return True

    def _stored_name(self, name: str) -> str | None:
        """The name under which the files have this tensor as it is; None if it must be converted or quantised."""
        if name in self._to_pack:
            return None
        if self._conversion is None:
            return self._names[name]
        group = self._conversion.group_of(self._names[name])
        return group.sources[0] if group.is_renaming else None

    def _converted(
        self, groups: list[dict[str, TensorHeader]], wanted: names.Wanted
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Several ranks each read and convert one group at once, and then broadcast the results in turn."""
        job, ready = control.current(), dict[str, torch.Tensor]()
        converters = sorted({number * job.size // _MOST_CONVERTERS for number in range(_MOST_CONVERTERS)})

        def convert(group: Mapping[str, TensorHeader]) -> None:
            ready.update({name: self._read(name) for name in group})

        for start in range(0, len(groups), len(converters)):
            turn = dict(zip(converters, groups[start:], strict=False))
            on_all_ranks(job, _WHAT, partial(convert, turn.get(job.rank, {})))
            for rank, group in turn.items():
                yield from scatter(group, ready.pop, wanted, source=rank)

    def _sliced(self, headers: Mapping[str, TensorHeader], wanted: names.Wanted) -> Iterator[tuple[str, torch.Tensor]]:
        """The tensors that need no conversion. If one rank cannot read its slices, all raise."""
        failure: DtfError | None = None
        try:
            for name, header in headers.items():
                if (stored := self._stored_name(name)) is None:
                    continue
                if name not in wanted:
                    yield name, self._reader.read(stored)
                elif (piece := wanted[name]) is None or piece.shape != header.shape:
                    yield name, tensor_file.empty(header)
                else:
                    yield name, pieces.mark(self._reader.read_piece(stored, piece), piece)
            if self._identity() != self._opened:
                failure = reading.changed(self._path)
        except DtfError as error:
            failure = error
        except OSError as error:
            failure = DtfError(f"Rank {control.current().rank} cannot read {self._path}: {error}. Load it again.")

        def report() -> None:
            if failure:
                raise failure

        on_all_ranks(control.current(), _WHAT, report)

    def _packed_headers(self, held: dict[str, TensorHeader]) -> dict[str, TensorHeader]:
        """For the weights of 4-bit layers, unless the file has them packed already."""
        packed = {}
        for path, layer in self._module.named_modules():
            name, shape = compat.uncompiled_name(f"{path}.weight".lstrip(".")), nf4.shape_before(layer)
            if shape and name in held and held[name].dtype != "U8":
                if tuple(held[name].shape) != shape:
                    raise DtfError(
                        f"{self._path} does not fit this model: {name} has shape {list(held[name].shape)}, not "
                        f"{list(shape)}. Build the model as it was."
                    )
                packed[name] = tensor_file.header_of(torch.uint8, [nf4.packed_bytes(math.prod(shape))])
        self._to_pack = set(packed)
        return packed

    def _read(self, name: str) -> torch.Tensor:
        theirs, read = self._names[name], self._reader.read
        tensor = read(theirs) if self._conversion is None else self._conversion.take(theirs, read)
        return nf4.pack(tensor.to(island().device)) if name in self._to_pack else tensor
