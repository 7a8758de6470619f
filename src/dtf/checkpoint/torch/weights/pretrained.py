"""Transformers' models, whose files may name and fuse tensors otherwise than the model does.

Transformers' own conversions run twice: on the meta device to learn names and shapes, and then on one group of
tensors at a time.
"""

import copy
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dtf.checkpoint.format.slices import Bytes
from dtf.checkpoint.format.tensors import TensorHeader, in_file_order, weights_metadata
from dtf.checkpoint.torch import names, tensor_file
from dtf.checkpoint.torch.weights import saving, whole
from dtf.checkpoint.weights.output import Group, Output
from dtf.comm import compat
from dtf.comm.batches import raw_bytes
from dtf.errors import DtfError

#: In the metadata of dtf's files that have the names of `save_pretrained`. Its other files have the model's own.
_CONVERTED = {"dtf_names": "transformers"}
CONFIG = "config.json"

_Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class _Group:
    """Tensors that are converted together, such as a layer's experts."""

    sources: list[str]
    convert: Callable[[_Tensors], _Tensors]
    #: Whether its one result is its first source, under whatever name.
    is_renaming: bool = False


class Conversion:
    """Converts the tensors `sources` into those that `headers` describes, one group at a time."""

    def __init__(self, sources: Mapping[str, TensorHeader], groups: list[_Group]) -> None:
        self.headers: dict[str, TensorHeader] = {}
        self._groups: dict[str, _Group] = {}
        self._sources = sources
        self._ready: _Tensors = {}
        for group in groups:
            try:
                results = group.convert({name: tensor_file.empty(sources[name]) for name in group.sources})
            except (RuntimeError, ValueError, LookupError) as error:
                raise DtfError(f"Transformers cannot convert {group.sources[0]} for this model: {error}") from None
            for name, tensor in results.items():
                self.headers[name], self._groups[name] = tensor_file.header_of(tensor.dtype, tensor.shape), group
        self.headers = in_file_order(self.headers)

    def group_of(self, name: str) -> _Group:
        """The group that a converted tensor comes from."""
        return self._groups[name]

    def sources(self) -> set[str]:
        """The tensors that go into any result."""
        return {source for group in self._groups.values() for source in group.sources}

    def groups_to_write(self) -> list[Group]:
        """The same conversion, from bytes to bytes."""
        groups: dict[int, Group] = {}
        for name, header in self.headers.items():
            group = self._groups[name]
            convert = None if group.is_renaming else partial(self._convert_bytes, group)
            groups.setdefault(id(group), Group(group.sources, {}, convert)).results[name] = header
        return list(groups.values())

    def _convert_bytes(self, group: _Group, arrays: dict[str, Bytes]) -> dict[str, Bytes]:
        sources = {name: tensor_file.from_bytes(arrays.pop(name), self._sources[name]) for name in group.sources}
        return {name: raw_bytes(tensor) for name, tensor in group.convert(sources).items()}

    def take(self, name: str, read: Callable[[str], torch.Tensor]) -> torch.Tensor:
        """One converted tensor, whose sources come from `read`. Each can be taken once."""
        if name not in self._ready:
            group = self._groups[name]
            self._ready |= group.convert({source: read(source) for source in group.sources})
        return self._ready.pop(name)


def is_model(module: nn.Module) -> bool:
    """Whether the module is one of Transformers' models."""
    return isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def save(module: nn.Module, folder: Path) -> None:
    """Write what `save_pretrained` would. Call it on every rank."""
    tied = whole.tied_names(module)
    with saving.tensors_of(module) as state:
        state.write(lambda: output(whole.unsplit_copy(module), state.headers, tied, folder))


def output(model: Any, headers: Mapping[str, TensorHeader], tied: Mapping[str, str], folder: Path) -> Output:
    """The folder of a model that is not split, and whose tensors have these `headers`."""
    left_out = {*_copies(model, tied), *never_stored(model)}
    # In the model's order, since some renamings depend on it.
    in_order = dict.fromkeys([*names.module_state(model), *headers])
    kept = {name: headers[name] for name in in_order if name in headers and name not in left_out}
    groups = _conversion_to_save(model, kept).groups_to_write()
    return Output(folder, groups, weights_metadata() | _CONVERTED, True, partial(_write_settings, model, folder, tied))


def _copies(model: Any, tied: Mapping[str, str]) -> list[str]:
    """All names of each tied parameter but the one that Transformers ties the others to."""
    families: dict[str, list[str]] = {}
    for name, first in tied.items():
        families.setdefault(first, [first]).append(name)
    followers = getattr(model, "all_tied_weights_keys", {})
    return [name for family in families.values() for name in sorted(family, key=followers.__contains__)[1:]]


def _conversion_to_save(model: Any, headers: Mapping[str, TensorHeader]) -> Conversion:
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    if getattr(model, "_weight_conversions", None) is None:
        # The default of `revert_weight_conversion`, which would else search the whole model again for each group.
        found = get_model_conversion_mapping(model, add_legacy=False)
        model._weight_conversions = [step for step in found if not isinstance(step, loading.PrefixChange)]
    steps = [step.reverse_transform() for step in reversed(model._weight_conversions)]
    converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
    # Some renamings depend on the names that came before, so Transformers must see all names at once.
    shapes = {name: tensor_file.empty(header) for name, header in headers.items()}
    expected = loading.revert_weight_conversion(model, shapes)
    renamed = {id(tensor): theirs for theirs, tensor in expected.items()}
    groups: list[_Group] = []
    fused: dict[str, list[str]] = {}
    for name, shape in shapes.items():
        theirs, pattern = loading.rename_source_key(name, [], converters)
        if pattern is None and id(shape) in renamed:
            groups.append(_Group([name], partial(_rename, renamed[id(shape)]), is_renaming=True))
        else:
            fused.setdefault(theirs, []).append(name)
    groups += [_Group(sources, partial(loading.revert_weight_conversion, model)) for sources in fused.values()]
    conversion = Conversion(headers, groups)
    if conversion.headers.keys() != expected.keys() or len(conversion.sources()) != len(headers):
        raise DtfError(
            f"dtf cannot give a {type(model).__name__} the names that Transformers' files have. Save it to a "
            ".safetensors file, which has the model's own names."
        )
    return conversion


def _rename(name: str, tensors: _Tensors) -> _Tensors:
    return {name: next(iter(tensors.values()))}


def _write_settings(model: Any, folder: Path, tied: Mapping[str, str]) -> None:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    # PEFT unties a head that it has trained apart, but tells so by addresses, which sharded tensors lack.
    if getattr(model, "all_tied_weights_keys", None) and not tied and getattr(config, "tie_word_embeddings", False):
        config.tie_word_embeddings = False
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def conversion_to_load(
    model: Any, stored: Mapping[str, TensorHeader], metadata: Mapping[str, str], source: Path
) -> Conversion:
    """From a file's tensors to those of `model`, an unsplit copy, as `from_pretrained` would convert them."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    live = model.state_dict()
    # Names alone cannot tell: some conversions change a tensor and keep its name.
    if "dtf_version" in metadata:
        is_theirs = metadata.items() >= _CONVERTED.items()
    else:
        is_theirs = source.is_dir() or source.with_name(CONFIG).exists() or not stored.keys() <= live.keys()
    steps = get_model_conversion_mapping(model) if is_theirs else []
    renamings = [step for step in steps if isinstance(step, loading.WeightRenaming)]
    converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    old_buffers = r"(\.attn\.(masked_)?bias|\.inv_freq|position_ids)$"
    ignored = re.compile("|".join([old_buffers, *(model._keys_to_ignore_on_load_unexpected or ())]))
    patterns: dict[str, dict[str, Any]] = {}
    for theirs in sorted(stored, key=loading.dot_natural_key):
        plain = compat.uncompiled_name(theirs)
        name, pattern = loading.rename_source_key(plain, renamings, converters, model.base_model_prefix, live)
        if name not in live and plain in live:
            name, pattern = plain, None
        if name in live or not ignored.search(name):
            patterns.setdefault(name, {})[theirs] = pattern

    def convert(name: str, tensors: _Tensors) -> _Tensors:
        converter: Any = copy.deepcopy(by_pattern[patterns[name][next(iter(tensors))]])
        for theirs in list(tensors):
            converter.add_tensor(name, theirs, patterns[name][theirs], tensors.pop(theirs))
        results = converter.convert(name, model=model, config=model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}

    def group(name: str, sources: list[str]) -> _Group:
        is_renaming = patterns[name][sources[0]] is None or name not in live
        return _Group(sources, partial(_rename if is_renaming else convert, name), is_renaming)

    return Conversion(stored, [group(name, list(sources)) for name, sources in patterns.items()])


def never_stored(model: Any) -> set[str]:
    """The names of tensors that the model computes for itself, and that its files leave out."""
    return set(model._keys_to_ignore_on_save or ())
