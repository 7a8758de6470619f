"""Wrappers for torch's private names, and for names that differ between its versions.

`tests/comm/test_compat.py` has a test for each, which fails when a torch release moves the name.
"""

import copy
import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch.nn.parallel import DistributedDataParallel
from torch.utils._device import DeviceContext as DeviceContext

# Renamed in 2.13.
all_gather_into = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_into = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

multiply_all = torch._foreach_mul_
zero_all: Callable[[list[Any]], Any] = torch._foreach_zero_
add_all = torch._foreach_add_
copy_all = torch._foreach_copy_
DispatchMode = torch.utils._python_dispatch.TorchDispatchMode
is_profiling = torch._C._autograd._profiler_enabled
BatchNorm = torch.nn.modules.batchnorm._BatchNorm
DisableTorchFunction = torch._C.DisableTorchFunction
DisableTorchFunctionSubclass = torch._C.DisableTorchFunctionSubclass
CAST_OP = torch.ops.aten._to_copy.default
work_of = torch._C._distributed_c10d._create_work_from_future  # type: ignore[attr-defined]
#: The number of the running backward pass, or -1.
backward_id = torch._C._current_graph_task_id
#: From a gradient hook: whether a node is a part of the running backward pass.
backward_runs: Callable[[Any], bool] = torch._C._will_engine_execute_node
#: Autograd numbers the nodes that a thread makes in order. This gives the number that the next will get.
next_node_number = torch._C._autograd._get_sequence_nr

#: The methods with which torch's layers initialise themselves. MultiheadAttention has the second.
RESET_METHODS = ("reset_parameters", "_reset_parameters")
#: The names of autograd's nodes for a compiled graph, and for an autograd.Function that torch.compile has traced.
COMPILED_NODE, TRACED_FUNCTION_NODE = "CompiledFunctionBackward", "ApplyTemplateBackward"
#: The names of autograd's nodes for `DTensor.from_local` and `DTensor.to_local`.
FROM_LOCAL_NODE, TO_LOCAL_NODE = "_FromTorchTensorBackward", "_ToTorchTensorBackward"
_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
#: The key, in a scheduler's `state_dict`, of the rates that it has given last.
LAST_RATES = "_last_lr"
#: The attribute and the `state_dict` key under which a SequentialLR or a ChainedScheduler holds its schedulers.
INNER_SCHEDULERS = "_schedulers"


@contextmanager
def _replaced(holder: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute for the time of a block."""
    before = getattr(holder, name)
    setattr(holder, name, value)
    try:
        yield
    finally:
        setattr(holder, name, before)


def group_name(group: dist.ProcessGroup) -> str:
    """The name under which torch has registered a process group."""
    return dist.distributed_c10d._world.pg_names[group]


def replace_default_group(group: Any, size: int) -> None:
    """Make `group`, which has `size` ranks, torch's default process group."""
    dist.distributed_c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(size)}
    dist.distributed_c10d._update_default_pg(group)


def default_group(group: Any) -> AbstractContextManager[None]:
    """Make `group` the default for a while. Torch numbers the ranks of a new group or mesh by the default group."""
    return _replaced(dist.distributed_c10d._world, "default_pg", group)


def no_device_bound() -> AbstractContextManager[None]:
    """Unbind the default group's device while a group of another backend is created.

    With a bound device, ranks outside a new group wait in an NCCL split that the group's members never join.
    """
    return _replaced(dist.group.WORLD, "bound_device_id", None)


def skip_groups(count: int) -> None:
    """Count `count` process groups as made. Torch names a group by its number, on which its ranks must agree."""
    dist.distributed_c10d._world.group_count += count


def split_color(ranks: Sequence[int]) -> int:
    """The color with which `new_group` splits NCCL's communicator for these sorted `ranks`."""
    return dist.distributed_c10d._process_group_color(list(ranks))


def dump_flight_recorder(backend: str) -> bytes:
    """The flight recorder's contents for "nccl" or "gloo", as a pickle."""
    dump = getattr(torch._C._distributed_c10d, "_dump_nccl_trace" if backend == "nccl" else "_dump_fr_trace")
    return bytes(dump())


def tensors_without_data() -> Any:
    """A context in which new tensors have a shape and a device, and choose kernels as real ones would."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def import_compiler() -> None:
    """Import Dynamo now, which torch would otherwise do on first use."""
    import torch._dynamo  # noqa: F401


def after_backward(callback: Callable[[], None]) -> None:
    """From a gradient hook: call `callback` when the running backward pass has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def in_backward() -> bool:
    """Whether this thread is running a backward pass."""
    return backward_id() != -1


def backward_reaches(parameter: torch.Tensor) -> bool:
    """From a gradient hook: whether the running backward pass gives `parameter` a gradient."""
    return parameter.requires_grad and backward_runs(torch.autograd.graph.get_gradient_edge(parameter).node)


def node_number(node: Any) -> int:
    """The sequence number that autograd gave `node`. See `next_node_number`."""
    return int(node._sequence_nr())


def running_node_number() -> int | None:
    """The `node_number` of the node that the backward pass is running, if it is running one."""
    node = torch._C._current_autograd_node()
    return None if node is None else node_number(node)


def is_grouped_mm(operator: Any) -> bool:
    """Whether this is the operator behind `F.grouped_mm`, which multiplies each expert's rows by its own matrix."""
    return bool(operator.name() == "aten::_grouped_mm")


def is_in_place(operator: Any) -> bool:
    """Whether an operator writes to an argument."""
    return bool(operator._schema.is_mutable)


def is_scalar_output(node: Any, output: int) -> bool:
    """Whether that output of the operation that made `node` has no dimension."""
    return not node._input_metadata[output].shape


def saved(node: Any, name: str) -> Any:
    """An argument or a result that an operation has saved for its backward pass."""
    return getattr(node, f"_saved_{name}")


def version(tensor: torch.Tensor) -> int:
    """A count of the changes made to `tensor` in place."""
    return tensor._version


def was_seeded() -> bool:
    """Whether the script has called `torch.manual_seed`."""
    # The call leaves a note for CUDA, unless that has started. Torch's own first seed is 46 bits or more.
    note = getattr(getattr(torch.cuda, "_lazy_seed_tracker", None), "manual_seed_all_cb", None)
    return note is not None or torch.initial_seed() < 1 << 40


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside a `torch.compile` wrapper, or `module` itself if it is not compiled."""
    inner: torch.nn.Module | None = module._modules.get("_orig_mod")
    return module if inner is None else inner


def uncompiled_name(name: str) -> str:
    """A dotted name without the parts that the wrappers of `torch.compile` add."""
    return name.replace("_orig_mod.", "")


def compile_options(compiled: Any) -> dict[str, Any]:
    """The arguments, apart from `fullgraph`, with which torch.compile made this module."""
    backend = compiled.dynamo_ctx.callback
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    if isinstance(backend, torch._TorchCompileInductorWrapper):
        return {"options": dict(backend.config), "dynamic": backend.dynamic}
    if isinstance(backend, torch._TorchCompileWrapper):
        return {"backend": backend.compiler_fn, "dynamic": backend.dynamic, **backend.kwargs}
    return {"backend": backend}


def uses_cuda_graphs(device: torch.device) -> bool:
    """Whether compiled code has run as a CUDA graph there. The next call of such code overwrites its results."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees") if device.type == "cuda" else None
    return trees is not None and trees.get_manager(device.index, create_if_none_exists=False) is not None


def outline(layers: list[torch.nn.Module]) -> tuple[list[Any], list[Any]]:
    """A summary that changes when these layers' children or parameters do. Far quicker than `parameters()`."""
    children = [id(child) for layer in layers for child in layer._modules.values()]
    parameters = (p for layer in layers for p in layer._parameters.values() if p is not None)
    return children, [(id(p), p.requires_grad, p.dtype, p.stride()) for p in parameters]


def child_table(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own dict of children. Unlike `named_children`, it has a repeated child under each key."""
    return module._modules


def parameter_table(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own dict of parameters. Unlike `setattr`, it also accepts a tensor that is no Parameter."""
    return module._parameters


def buffer_table(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own dict of buffers, with those that are None."""
    return module._buffers


def share_tables(proxy: torch.nn.Module, module: torch.nn.Module) -> None:
    """Give `proxy` the very dicts of children and parameters that `module` has."""
    vars(proxy).update(_modules=module._modules, _parameters=module._parameters)


def is_non_persistent(module: torch.nn.Module, key: str) -> bool:
    """Whether `key` is a buffer that the module's `state_dict` leaves out."""
    return key in module._non_persistent_buffers_set


def has_forward_pre_hook(module: torch.nn.Module, hook: Callable[..., Any]) -> bool:
    """Whether `hook` is registered to run before the module's forward."""
    return hook in module._forward_pre_hooks.values()


def hooks_on(holder: torch.nn.Module | torch.Tensor) -> list[Any]:
    """The forward and backward hooks of a module, or the gradient hooks of a tensor."""
    kinds = _MODULE_HOOKS if isinstance(holder, torch.nn.Module) else _TENSOR_HOOKS
    return [hook for kind in kinds for hook in (getattr(holder, kind) or {}).values()]


def is_spectral_norm_vector(layer: torch.nn.Module, key: str) -> bool:
    """Whether the buffer `key` belongs to the power iteration of either of torch's two spectral norms."""
    has_hook = key.endswith(("_u", "_v")) and f"{key[:-2]}_orig" in layer._parameters
    return has_hook or type(layer).__name__ == "_SpectralNorm"


def is_view(tensor: torch.Tensor) -> bool:
    """Whether autograd treats `tensor` as a view of another tensor."""
    return tensor._base is not None


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor of which `tensor` is a view, or else `tensor` itself."""
    return tensor if tensor._base is None else tensor._base


def mark_as_parameter(tensor: torch.Tensor) -> None:
    """Make `isinstance(tensor, nn.Parameter)` hold for an instance of a tensor subclass."""
    vars(tensor)["_is_param"] = True


def without_tf32() -> AbstractContextManager[None]:
    """Multiply float32 matrices in full precision on CUDA. Older versions of torch have only `allow_tf32`."""
    matmul = torch.backends.cuda.matmul
    name, value = ("fp32_precision", "ieee") if hasattr(matmul, "fp32_precision") else ("allow_tf32", False)
    return _replaced(matmul, name, value)


def stored_buffers(module: torch.nn.Module) -> list[torch.Tensor]:
    """The module's own buffers that belong to its `state_dict`."""
    skipped = module._non_persistent_buffers_set
    return [buffer for name, buffer in module._buffers.items() if buffer is not None and name not in skipped]


def load_state_dict(module: torch.nn.Module, state: dict[str, Any]) -> None:
    """`module.load_state_dict(state, strict=False)` in linear time. Torch searches all keys again for each child."""
    if getattr(module.load_state_dict, "__func__", None) is not torch.nn.Module.load_state_dict:
        module.load_state_dict(state, strict=False)
        return
    metadata, errors = getattr(state, "_metadata", None) or {}, list[str]()
    unmatched = torch.nn.modules.module._IncompatibleKeys([], [])

    def load(layer: torch.nn.Module, own: dict[str, Any], prefix: str) -> None:
        layer._load_from_state_dict(own, prefix, metadata.get(prefix[:-1], {}), True, *unmatched, errors)
        by_child: dict[str, dict[str, Any]] = {}
        for key, value in own.items():
            by_child.setdefault(key.removeprefix(prefix).partition(".")[0], {})[key] = value
        for name, child in layer._modules.items():
            if child is not None:
                load(child, by_child.get(name, {}), f"{prefix}{name}.")
        for hook in layer._load_state_dict_post_hooks.values():
            hook(layer, unmatched)

    load(module, state, "")
    if errors:
        raise RuntimeError(f"Cannot load the {type(module).__name__}: {' '.join(errors)}")


def customises_loading(layer: torch.nn.Module) -> bool:
    """Whether the layer has code of its own that sees a state before torch copies that into its tensors."""
    return bool(layer._load_state_dict_pre_hooks) or any(
        getattr(getattr(layer, method), "__func__", None) is not getattr(torch.nn.Module, method)
        for method in ("_load_from_state_dict", "load_state_dict")
    )


def with_versions_of(state: Mapping[str, Any], original: Mapping[str, Any]) -> dict[str, Any]:
    """`state` with the layers' version numbers from a real `state_dict`. Without them, layers expect an old format."""
    versioned: Any = OrderedDict(state)
    versioned._metadata = getattr(original, "_metadata", None)
    return versioned  # type: ignore[no-any-return]


def copy_without_hooks(layer: torch.nn.Module, keeps: Callable[[str], bool]) -> torch.nn.Module:
    """A shallow copy of a layer, with the attributes whose names `keeps` accepts, as it was before FSDP and compile.

    Of the hooks, only those that shape its `state_dict` remain. The copy's dicts of parameters, buffers and
    children are its own, and can be changed.
    """
    kind = type(layer)
    # FSDP makes a subclass, and Transformers looks its conversions up by the name of the class.
    copy: torch.nn.Module = object.__new__(kind.__bases__[-1] if kind.__bases__[0].__name__ == "FSDPModule" else kind)
    attributes = vars(copy)
    for key, value in vars(layer).items():
        if keeps(key) and key != "_compiled_call_impl":
            is_hooks = key.startswith("_") and key.endswith("_hooks") and key != "_state_dict_hooks"
            attributes[key] = OrderedDict() if is_hooks else value
    for key in ("_parameters", "_buffers", "_modules"):
        attributes[key] = dict(attributes[key].items())
    return copy


def sized_when_loaded(layer: torch.nn.Module) -> list[torch.Tensor]:
    """The tensors that take their shape from a state: lazy ones, and buffers such as a quantiser's."""
    loads_itself = not type(layer)._load_from_state_dict.__module__.startswith("torch.nn.")
    tensors = [*layer.parameters(recurse=False), *layer.buffers(recurse=False)]
    return list(filter(torch.nn.parameter.is_lazy, tensors)) + (stored_buffers(layer) if loads_itself else [])


def tensors_sharing(tensor: torch.Tensor) -> int:
    """A count that grows with each tensor that uses the memory of this one."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def skips_steps_on_device(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the optimizer honours `found_inf` by itself, as fused Adam and AdamW do."""
    # Fused SGD does too, but leaves its momentum uninitialised if it skips its first step.
    return isinstance(optimizer, torch.optim.Adam) and getattr(optimizer, "_step_supports_amp_scaling", False)


def count_as_stepped(optimizer: Any) -> None:
    """Keep a scheduler from warning that it was stepped before its optimizer."""
    optimizer._opt_called = True


def inner_schedulers(scheduler: Any) -> Sequence[Any]:
    """The schedulers directly inside a SequentialLR or a ChainedScheduler; none for any other."""
    return getattr(scheduler, INNER_SCHEDULERS, ())


def step_without_hooks(optimizer: torch.optim.Optimizer) -> None:
    """Call the optimizer's `step` without its step hooks."""
    hooked: Any = type(optimizer).step
    hooked.__wrapped__(optimizer)


def as_step_of(optimizer: torch.optim.Optimizer, body: Callable[[torch.optim.Optimizer], Any]) -> Any:
    """Run `body` between the optimizer's step hooks."""
    count_as_stepped(optimizer)
    return optimizer.profile_hook_step(body)(optimizer)


def graphs_cut_every(bucket_bytes: int) -> AbstractContextManager[None]:
    """Have torch.compile cut its graph as it does for DDP, so that gradients arrive bucket by bucket."""
    stand_in = SimpleNamespace(bucket_bytes_cap=max(bucket_bytes, 1 << 20))  # It allows no less.
    return _replaced(DistributedDataParallel, "_active_ddp_module", stand_in)


def with_collate_fn(loader: torch.utils.data.DataLoader[Any], collate_fn: Any) -> torch.utils.data.DataLoader[Any]:
    """A copy of `loader`, without the persistent workers that it may have started."""
    clone = copy.copy(loader)
    clone.collate_fn, clone._iterator = collate_fn, None
    return clone


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor, outside autograd; any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def is_dtensor(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is a DTensor. Unlike `isinstance`, this needs no slow import."""
    return hasattr(tensor, "_local_tensor")


def plain_if_scalar(tensor: Any) -> Any:
    """Convert a one-element DTensor, such as a loss over split logits, to a plain tensor."""
    return tensor.full_tensor() if is_dtensor(tensor) and tensor.numel() == 1 else tensor


def fsdp_group(unit: Any) -> Any:
    """FSDP's record of a sharded module's own parameters; None if it has none."""
    return unit._get_fsdp_state()._fsdp_param_group


@contextmanager
def fsdp_taking_integers(unit: torch.nn.Module) -> Iterator[None]:
    """Around `fully_shard(unit)`. Torch 2.11 makes each shard require a gradient at first, and casts integers too."""
    if all(parameter.is_floating_point() or parameter.is_complex() for parameter in unit.parameters()):
        yield
        return
    from torch.distributed.fsdp import MixedPrecisionPolicy

    new: Any = torch.nn.Parameter.__new__
    defaults, new.__defaults__ = new.__defaults__, (None, False)
    try:
        yield
    finally:
        new.__defaults__ = defaults
    for record in getattr(fsdp_group(unit), "fsdp_params", ()):
        if not record.sharded_param.is_floating_point():
            record.init_dtype_attrs = lambda _, set_dtypes=record.init_dtype_attrs: set_dtypes(MixedPrecisionPolicy())


def fsdp_pairs(group: Any) -> list[tuple[torch.nn.Parameter, torch.nn.Parameter]]:
    """Each shard with its unsharded parameter. Valid only once the group has been all-gathered."""
    return [(record.sharded_param, record.unsharded_param) for record in group.fsdp_params]


def set_fsdp_gradients(group: Any, gradients: Sequence[torch.Tensor | None]) -> None:
    """Give the group whole gradients to reduce, in the order of `fsdp_pairs`. They may be wider than the parameters."""
    for record, gradient in zip(group.fsdp_params, gradients, strict=True):
        record.unsharded_accumulated_grad = gradient


def fsdp_reduce_scatter(group: Any) -> Any:
    """The group's reduce-scatter: FSDP's own, or what `set_custom_reduce_scatter` was given."""
    return group._reduce_scatter_comm


def before_fsdp_reduces(group: Any, callback: Callable[[], None]) -> None:
    """Call `callback` each time FSDP is about to reduce the group's gradients."""
    inner = group.post_backward

    def post_backward(*unused: Any) -> None:
        if group.is_unsharded:
            callback()
        inner(*unused)

    group.post_backward = post_backward


def skip_fsdp_cleanup_while(group: Any, is_held: Callable[[], bool]) -> None:
    """While `is_held()`, the group neither frees its gathered parameters nor reduces their gradients."""
    for name in ("reshard", "post_backward"):
        inner = getattr(group, name)
        setattr(group, name, lambda *args, inner=inner: None if is_held() else inner(*args))


def end_fsdp_backward(root: Any) -> None:
    """Reduce all gradients and free all gathered parameters, as the end of a backward pass does."""
    root._get_fsdp_state()._root_post_backward_final_callback()


@contextmanager
def checkpoints_not_reentrant(is_wanted: Callable[[], bool]) -> Iterator[None]:
    """Where `is_wanted()`, `checkpoint(..., use_reentrant=True)` runs as with False, which gives the same gradients."""
    module = torch.utils.checkpoint
    reentrant = module.CheckpointFunction

    def apply(function: Any, preserve_rng_state: bool, *args: Any) -> Any:
        if not is_wanted() or not any(getattr(argument, "requires_grad", False) for argument in args):
            return reentrant.apply(function, preserve_rng_state, *args)
        return module.checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state)

    vars(module)["CheckpointFunction"] = SimpleNamespace(apply=apply)
    try:
        yield
    finally:
        vars(module)["CheckpointFunction"] = reentrant


@contextmanager
def checkpoints_skipped() -> Iterator[None]:
    """`checkpoint(function, ...)` only calls the function, so that the backward pass runs nothing again."""

    def around_forward(*_: Any, **__: Any) -> Iterator[None]:
        yield

    module, plain = torch.utils.checkpoint, SimpleNamespace(apply=lambda function, _, *args: function(*args))
    with (
        _replaced(module, "CheckpointFunction", plain),
        _replaced(module, "_checkpoint_without_reentrant_generator", around_forward),
    ):
        yield


def replace_total_norm(replacement: Callable[..., torch.Tensor]) -> None:
    """Have torch's `clip_grad_norm_` get its norm from `replacement(original, gradients, ...)`."""
    module = torch.nn.utils.clip_grad
    vars(module)["_get_total_norm"] = functools.partial(replacement, module._get_total_norm)


def clip_each_mesh_apart() -> None:
    """Let torch's `clip_grad_norm_` scale DTensors of several meshes, which one of its operations cannot take."""
    module = torch.nn.utils.clip_grad
    original = module._clip_grads_with_norm_

    def clip(parameters: Sequence[torch.Tensor], *args: Any) -> None:
        by_mesh: dict[Any, list[torch.Tensor]] = {}
        for parameter in parameters:
            by_mesh.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
        for alike in by_mesh.values():
            original(alike, *args)

    vars(module)["_clip_grads_with_norm_"] = clip


def replace_muon_update(replacement: Callable[..., None]) -> None:
    """Have torch's Muon update each group by `replacement(original, parameters, gradients, momenta, **settings)`."""
    if (module := sys.modules.get("torch.optim._muon")) is not None:  # From torch 2.9.
        vars(module)["muon"] = functools.partial(replacement, module.muon)


def orthogonalise_as_muon(matrix: torch.Tensor, group: Mapping[str, Any]) -> torch.Tensor:
    """Muon's Newton-Schulz iteration, with a group's settings. It overwrites a bf16 `matrix`."""
    iterate = sys.modules["torch.optim._muon"]._zeropower_via_newtonschulz
    return iterate(matrix, group["ns_coefficients"], group["ns_steps"], group["eps"])  # type: ignore[no-any-return]


def muon_rate(lr: Any, adjust_lr_fn: str | None, shape: torch.Size) -> Any:
    """The learning rate that Muon uses for a matrix of that shape."""
    return sys.modules["torch.optim._muon"]._adjust_lr(lr, adjust_lr_fn, shape)


def start_fsdp(root: Any) -> None:
    """Do what the first call of the root does, for methods that call the layers below it directly."""
    root._get_fsdp_state()._lazy_init()


def replace_fsdp_all_reduce(group: Any, add_up: Callable[[torch.Tensor], None]) -> None:
    """Have `add_up` sum a hybrid's shards in place. FSDP's own hook would only run after its all-reduce."""
    size = group.mesh_info.replicate_process_group.size

    class StandIn:
        """The two methods of a process group that FSDP calls for its all-reduce."""

        def size(self) -> Any:
            return size()

        def allreduce(self, tensors: list[torch.Tensor], *_: Any) -> None:
            add_up(*tensors)

    group.mesh_info = copy.copy(group.mesh_info)
    group.mesh_info.replicate_process_group = StandIn()
