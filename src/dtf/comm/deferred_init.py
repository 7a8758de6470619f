"""Recording what is done to the tensors of a `with torch.device("meta")` block, after torchdistX's `deferred_init`.

A record belongs to a storage, so it follows views and `.data`, and is freed with the last tensor that needs it.
"""

import copy
import functools
import inspect
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FrameType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from dtf.comm import compat
from dtf.comm.compat import DeviceContext, DisableTorchFunction, DisableTorchFunctionSubclass
from dtf.comm.replay import Call, Placeholder, Value, View, leaf_tensors, map_leaves

#: Each meta storage's number and last writer. None where its values come from a tensor that has no record.
_records: WeakKeyDictionary[torch.UntypedStorage, tuple[int, Call] | None] = WeakKeyDictionary()
_numbers = itertools.count()
_thread = threading.local()
_initialised_layers: WeakSet[nn.Module] = WeakSet()
_GET_IS_META = inspect.getattr_static(torch.Tensor, "is_meta").__get__


class DeferredTensor(torch.Tensor):
    """A recorded meta tensor. Its class lets the recording go on after its block has ended."""

    def __new__(cls, data: torch.Tensor, requires_grad: bool = True, **_: Any) -> Any:
        # Accelerate fills a model by calling `type(parameter)(data, requires_grad)`.
        return nn.Parameter(data, requires_grad)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with DisableTorchFunctionSubclass():
            return _observe(func, args, kwargs, lambda: func(*args, **kwargs), _make_deferred)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        clone = self.detach().clone().requires_grad_(self.requires_grad)
        _make_deferred(clone)
        vars(clone).update(copy.deepcopy(vars(self), memo))
        return clone


def _make_deferred(tensor: torch.Tensor) -> None:
    if type(tensor) is nn.Parameter:
        compat.mark_as_parameter(tensor)
    tensor.__class__ = DeferredTensor


class _RecordingContext(DeviceContext):
    """The mode that `with torch.device("meta")` enters."""

    @functools.cached_property
    def _plain_tensors(self) -> WeakValueDictionary[int, torch.Tensor]:
        return WeakValueDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _patch_transformers()  # It imports its models on first use, which may be inside the block.
        run = functools.partial(super().__torch_function__, func, types, args, dict(kwargs or {}))
        # `nn.Parameter(tensor)` requires this of a subclass.
        keeps_class = func is torch.Tensor.detach and isinstance(args[0], DeferredTensor)
        return _observe(func, args, kwargs or {}, run, _make_deferred if keeps_class else self._follow)

    def _follow(self, tensor: torch.Tensor) -> None:
        if type(tensor) is nn.Parameter:  # At once, because no mode sees the making of a parameter's deep copy.
            _make_deferred(tensor)
        else:  # Later, because a script's own subclass of Parameter can be made only from a plain tensor.
            self._plain_tensors[id(tensor)] = tensor

    def __del__(self) -> None:
        """The end of the block, where torch drops its mode without calling `__exit__`."""
        for tensor in vars(self).get("_plain_tensors", {}).values():
            _make_deferred(tensor)


def record_in(context: DeviceContext) -> None:
    """Record the block of a meta device's new `context`."""
    if not _is_in_from_pretrained():
        context.__class__ = _RecordingContext


def is_recorded(tensor: torch.Tensor) -> bool:
    """Whether a recorded call has made `tensor` or written to it."""
    return (storage := _meta_storage(tensor)) is not None and storage in _records


def value_of(tensor: torch.Tensor) -> Value | None:
    """What `replay` needs to make a meta tensor as it stands; None if that is not known."""
    with DisableTorchFunction():
        storage = _meta_storage(tensor)
        record = None if storage is None else _records.get(storage)
        return record and Value(View.of(tensor, record[0]), record[1])


def _meta_storage(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """None for the tensors that cannot be followed: those without a storage, or without a version counter."""
    with suppress(NotImplementedError):
        if tensor.is_meta and not tensor.is_inference():
            return tensor.untyped_storage()
    return None


def _observe(func: Any, args: Any, kwargs: Any, run: Callable[[], Any], follow: Callable[[torch.Tensor], None]) -> Any:
    """Return `run()`, which calls `func`, and record the call. `follow` gets each recorded tensor of a plain class."""
    if torch.compiler.is_compiling() or getattr(_thread, "is_observing", False):
        return run()
    _thread.is_observing = True
    try:
        with DisableTorchFunction():
            func, args, kwargs, uncounted = _as_recorded(func, args, kwargs)
            tensors = [tensor for tensor in leaf_tensors((args, kwargs)) if tensor.is_meta]
            inputs = [value_of(tensor) for tensor in tensors]
            read = [(tensor, storage) for tensor in tensors if (storage := _meta_storage(tensor)) is not None]
            versions = [None if id(tensor) in map(id, uncounted) else compat.version(tensor) for tensor, _ in read]
        result = run()
        with DisableTorchFunction():
            results = leaf_tensors(result)
            changes = zip(read, versions, strict=True)
            written = [storage for (tensor, storage), version in changes if compat.version(tensor) != version]
            _record(func, (args, kwargs), inputs, [storage for _, storage in read], written, results)
            for tensor in tensors + results:
                if type(tensor) in (torch.Tensor, nn.Parameter) and is_recorded(tensor):
                    follow(tensor)
        return result
    finally:
        _thread.is_observing = False


def _as_recorded(func: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any, Any]:
    """The call to record for this one, and the tensors that it changes though their version counters do not say so."""
    if func is torch.Tensor.__deepcopy__:
        return torch.Tensor.clone, args[:1], {}, ()
    if func is F.batch_norm:
        return func, args, kwargs, args[1:3]
    # `trunc_normal_` and `orthogonal_` return at once for a meta tensor, so their test is all that shows of them.
    if func == _GET_IS_META and (frame := _caller()).f_globals is vars(nn.init):
        code = frame.f_code
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        return FunctionType(code, frame.f_globals), (), {name: frame.f_locals[name] for name in names}, args
    return func, args, kwargs, ()


def _record(
    func: Any,
    arguments: tuple[Any, dict[str, Any]],
    inputs: list[Value | None],
    read: list[torch.UntypedStorage],
    written: list[torch.UntypedStorage],
    results: list[torch.Tensor],
) -> None:
    new: dict[torch.UntypedStorage, int] = {}
    for index, result in enumerate(results):
        storage = _meta_storage(result) if type(result) is torch.Tensor else None
        if storage is not None and storage not in read and storage not in _records:
            new.setdefault(storage, index)
    if not new and not written:
        return
    known = [value for value in inputs if value is not None]
    if len(known) < len(inputs):
        _records.update(dict.fromkeys([*new, *written]))
        return
    ids = {storage: next(_numbers) for storage in new}
    ids |= {storage: record[0] for storage in written if (record := _records[storage]) is not None}
    created = {index: View.of(results[index], ids[storage]) for storage, index in new.items()}
    generator = arguments[1].get("generator")
    seed = draw_seed(generator) if generator is not None or compat.was_seeded() else None
    call = Call(next(_numbers), func, map_leaves(_stored, arguments), known, created, torch.get_default_dtype(), seed)
    _records.update({storage: (storage_id, call) for storage, storage_id in ids.items()})


def draw_seed(generator: torch.Generator | None = None) -> int:
    """A seed for one call. It comes from the script's own generator, so that models built from one seed are equal."""
    return int(torch.randint(1 << 62, (), generator=generator, device=generator.device if generator else "cpu"))


def _stored(argument: Any) -> Any:
    """Real data is copied, since the script may go on to change it."""
    if isinstance(argument, torch.Tensor):
        return Placeholder.INPUT if argument.is_meta else argument.detach().to("cpu", copy=True)
    if isinstance(argument, np.ndarray):
        return torch.tensor(argument.copy(), device="cpu")
    return None if isinstance(argument, torch.Generator) else argument


def _frames() -> Iterator[FrameType]:
    """The callers outside this module, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals is not globals():
            yield frame
        frame = frame.f_back


def _caller() -> FrameType:
    return next(frame for frame in _frames() if frame.f_code.co_name != "__torch_function__")


def _is_in_from_pretrained() -> bool:
    """Transformers builds on the meta device there, and gives the model its values itself."""
    places = ((frame.f_globals.get("__name__"), frame.f_code.co_name) for frame in _frames())
    return ("transformers.modeling_utils", "from_pretrained") in places


def _patch_transformers() -> None:
    """Have a model of Transformers run its initialisers in a recorded block, where it would leave them out."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base is None or hasattr(base.init_weights, "initialises_on_meta"):
        return
    original = base.init_weights

    @functools.wraps(original)
    def init_weights(model: Any) -> None:
        if is_recorded(torch.empty(0)):
            # An outer model skips the layers that an inner one has marked. Marks that stayed would also make
            # `to_empty()` followed by `init_weights()` skip them.
            layers = [layer for layer in model.modules() if "_is_hf_initialized" not in vars(layer)]
            for layer in layers:
                layer._is_hf_initialized = layer in _initialised_layers
            model.initialize_weights()
            for layer in layers:
                del layer._is_hf_initialized
            _initialised_layers.update(layers)
        original(model)

    vars(init_weights)["initialises_on_meta"] = True
    base.init_weights = init_weights
