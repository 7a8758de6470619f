"""Files of weights whose layout is fixed beforehand, so that several ranks or threads can fill them at once."""

import os
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from dtf.checkpoint.format import finite, replacing, tensors
from dtf.checkpoint.format.slices import Bytes
from dtf.checkpoint.format.tensors import TensorHeader
from dtf.checkpoint.shares import transport
from dtf.checkpoint.weights import folders
from dtf.errors import DtfError
from dtf.files import cannot_write, write_whole


class WholeTensors(Protocol):
    """A model's tensors, wherever their pieces lie."""

    @property
    def headers(self) -> Mapping[str, TensorHeader]: ...

    def read(self, names: Sequence[str]) -> Generator[Bytes, None, None]:
        """These tensors, one at a time."""


class Group(NamedTuple):
    """Tensors of the files that are made together, out of the model's tensors `sources`."""

    sources: list[str]
    results: dict[str, TensorHeader]
    #: Gives the bytes of each result. None if the one result is the one source, as it is.
    convert: Callable[[dict[str, Bytes]], Mapping[str, Any]] | None = None


def unchanged(headers: Mapping[str, TensorHeader]) -> list[Group]:
    """The groups that write these tensors under their own names."""
    return [Group([name], {name: header}) for name, header in headers.items()]


class Place(NamedTuple):
    """Where a tensor's bytes begin."""

    file: str
    offset: int
    header: TensorHeader


@dataclass(frozen=True)
class Output:
    """What is to be written at `target`, which is one file unless it `is_folder`."""

    target: Path
    groups: list[Group]
    metadata: Mapping[str, str]
    is_folder: bool = False
    #: Writes what belongs beside the weights, such as a config, once they are in place.
    finish: Callable[[], object] | None = None

    @property
    def folder(self) -> Path:
        """The folder that the files end up in."""
        return self.target if self.is_folder else self.target.parent

    @cached_property
    def files(self) -> dict[str, dict[str, TensorHeader]]:
        """Each file's tensors. They are sorted by name, since each layout of a model lists them in another order."""
        headers = {name: header for group in self.groups for name, header in group.results.items()}
        in_order = tensors.in_file_order({name: headers[name] for name in sorted(headers, key=_natural_key)})
        return folders.split(in_order) if self.is_folder else {self.target.name: in_order}

    @cached_property
    def places(self) -> dict[str, Place]:
        """Each tensor's place."""
        places = {}
        for file, headers in self.files.items():
            offset = len(tensors.beginning(headers, self.metadata))
            for name, header in headers.items():
                places[name] = Place(file, offset, header)
                offset += header.bytes
        return places

    def old_files(self) -> list[Path]:
        """The files of weights that are there now, and that the new ones replace."""
        return [
            file for file in (folders.replaced_in(self.target) if self.is_folder else [self.target]) if file.is_file()
        ]

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """A hidden folder with the files, which have only their headers. A full disk so never mixes two models."""
        with ExitStack() as stack:
            with self.writing():
                staged = stack.enter_context(replacing.staging(self.folder))
                for file, headers in self.files.items():
                    (staged / file).write_bytes(tensors.beginning(headers, self.metadata))
            yield staged

    def commit(self, staged: Path, not_finite: finite.NonFinite) -> None:
        """Put the filled files in place of the old ones, unless what `Filler` has found forbids it."""
        with self.writing():
            old, moved = self.old_files(), list(self.files)
            replacing.require_finite(not_finite, old, self.target)
            if len(self.files) > 1:
                write_whole(staged / folders.INDEX, lambda file: file.write_text(folders.index_text(self.files)))
                moved.append(folders.INDEX)
            if self.is_folder:
                replacing.swap(staged, moved, [self.target / folders.INDEX, *old])
            else:
                (staged / self.target.name).replace(self.target)
            if self.finish:
                self.finish()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Report an OSError as a failure to write the target."""
        try:
            yield
        except OSError as error:
            raise cannot_write(self.target, error) from None


class Filler:
    """Writes tensors to their places in staged files. Several threads may use it at once."""

    def __init__(self, output: Output, descriptors: Mapping[str, int], scans: bool) -> None:
        self._output, self._descriptors, self._scans = output, descriptors, scans
        self._findings: list[finite.NonFinite] = []

    @property
    def not_finite(self) -> finite.NonFinite:
        """What it has found so far, if it scans."""
        return finite.union(self._findings)

    def put(self, name: str, data: Bytes, start: int = 0) -> None:
        """Write a tensor's bytes from the byte `start` on."""
        file, offset, header = self._output.places[name]
        offset += start
        for chunk in transport.in_chunks([data]):
            if self._scans and (kinds := finite.kinds_in(header.dtype, [chunk])):
                self._findings.append({name: kinds})
            rest = chunk
            while rest:
                count = os.pwrite(self._descriptors[file], rest, offset)
                rest, offset = rest[count:], offset + count

    def put_groups(self, groups: Sequence[Group], source: WholeTensors) -> None:
        """Read, convert and write one group at a time."""
        arrays = source.read([name for group in groups for name in group.sources])
        try:
            for group in groups:
                self._put_group(group, arrays)
        finally:
            arrays.close()

    def _put_group(self, group: Group, arrays: Iterator[Bytes]) -> None:
        if group.convert:
            results = group.convert({name: next(arrays) for name in group.sources})
        else:
            results = dict.fromkeys(group.results, next(arrays))
        for name, header in group.results.items():
            if results[name].nbytes != header.bytes:  # It would overwrite its neighbour, or leave a hole.
                raise DtfError(
                    f"{name} has {results[name].nbytes} bytes after its conversion, and not {header.bytes}. Save the "
                    "model to a .safetensors file, which has the model's own tensors."
                )
            self.put(name, results[name])


@contextmanager
def filling(output: Output, staged: Path, files: Iterable[str], *, scans: bool) -> Iterator[Filler]:
    """Open these staged files, and make them durable at the end. With `scans`, look for NaN and infinities."""
    with output.writing(), ExitStack() as stack:
        descriptors = {file: stack.enter_context((staged / file).open("r+b", 0)).fileno() for file in files}
        yield Filler(output, descriptors, scans)
        for descriptor in descriptors.values():
            os.fsync(descriptor)


def _natural_key(name: str) -> tuple[str, str]:
    """Sorts layer 2 before layer 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), name), name
