"""Every use of torch's private names, and of names that differ between its versions."""

import copy
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch.nn.parallel import DistributedDataParallel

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


def group_name(group: dist.ProcessGroup) -> str:
    return dist.distributed_c10d._world.pg_names[group]


work_of = torch._C._distributed_c10d._create_work_from_future  # type: ignore[attr-defined]


def replace_default_group(group: Any, size: int) -> None:
    dist.distributed_c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(size)}
    dist.distributed_c10d._update_default_pg(group)


@contextmanager
def default_group(group: Any) -> Iterator[None]:
    """Torch numbers the ranks of a new group, or of a mesh, by its default one."""
    world = dist.distributed_c10d._world
    before, world.default_pg = world.default_pg, group
    try:
        yield
    finally:
        world.default_pg = before


@contextmanager
def no_device_bound() -> Iterator[None]:
    """While one is, ranks outside a new group wait in an NCCL split, which members of another backend never join."""
    default: Any = dist.group.WORLD
    bound, default.bound_device_id = default.bound_device_id, None
    try:
        yield
    finally:
        default.bound_device_id = bound


def dump_flight_recorder(backend: str) -> bytes:
    """Of "nccl" or "gloo", as a pickle."""
    dump = getattr(torch._C._distributed_c10d, "_dump_nccl_trace" if backend == "nccl" else "_dump_fr_trace")
    return bytes(dump())


def tensors_without_data() -> Any:
    """A context in which new tensors have a shape and a device, and choose kernels as real ones would."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def causal_to_the_end(queries: int, keys: int) -> torch.Tensor:
    """`causal_lower_right`, without the 8 bytes for each pair that its constructor reserves by accident."""
    from torch.nn.attention.bias import CausalBias, CausalVariant

    bias = CausalBias.__new__(CausalBias)
    CausalBias.__init__(bias, CausalVariant.LOWER_RIGHT, queries, keys)
    return bias


def import_compiler() -> None:
    import torch._dynamo  # noqa: F401


def after_backward(callback: Callable[[], None]) -> None:
    """From a gradient hook: call `callback` when the running backward pass has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_id() -> int:
    """The number of the running backward pass, or -1."""
    return int(torch._C._current_graph_task_id())


def in_backward() -> bool:
    return backward_id() != -1


def backward_reaches(parameter: torch.Tensor) -> bool:
    """From a gradient hook: whether the running backward pass gives `parameter` a gradient."""
    return parameter.requires_grad and backward_runs(torch.autograd.graph.get_gradient_edge(parameter).node)


def backward_runs(node: Any) -> bool:
    """From a gradient hook: whether `node` is a part of the running backward pass."""
    return bool(torch._C._will_engine_execute_node(node))


def next_node_number() -> int:
    """Autograd numbers the nodes that a thread makes in order. This is the number that the next will get."""
    return int(torch._C._autograd._get_sequence_nr())


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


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
    inner: torch.nn.Module | None = module._modules.get("_orig_mod")
    return module if inner is None else inner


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
    """What changes when these layers' children or parameters do. Far quicker than walking `parameters()`."""
    children = [id(child) for layer in layers for child in layer._modules.values()]
    parameters = (p for layer in layers for p in layer._parameters.values() if p is not None)
    return children, [(id(p), p.requires_grad, p.dtype, p.stride()) for p in parameters]


def stored_buffers(module: torch.nn.Module) -> list[torch.Tensor]:
    """The module's own buffers that belong to its `state_dict`."""
    skipped = module._non_persistent_buffers_set
    return [buffer for name, buffer in module._buffers.items() if buffer is not None and name not in skipped]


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


def step_without_hooks(optimizer: torch.optim.Optimizer) -> None:
    hooked: Any = type(optimizer).step
    hooked.__wrapped__(optimizer)


def as_step_of(optimizer: torch.optim.Optimizer, body: Callable[[torch.optim.Optimizer], Any]) -> Any:
    """Run `body` between the optimizer's step hooks."""
    count_as_stepped(optimizer)
    return optimizer.profile_hook_step(body)(optimizer)


@contextmanager
def graphs_cut_every(bucket_bytes: int) -> Iterator[None]:
    """Have torch.compile cut its graph as it does for DDP, so that gradients arrive bucket by bucket."""
    holder: Any = DistributedDataParallel
    bucket_bytes = max(bucket_bytes, 1 << 20)  # It allows no less.
    before, holder._active_ddp_module = (
        holder._active_ddp_module,
        SimpleNamespace(bucket_bytes_cap=bucket_bytes),
    )
    try:
        yield
    finally:
        holder._active_ddp_module = before


def with_collate_fn(loader: torch.utils.data.DataLoader[Any], collate_fn: Any) -> torch.utils.data.DataLoader[Any]:
    """A copy of `loader`, without the persistent workers that it may have started."""
    twin = copy.copy(loader)
    twin.collate_fn, twin._iterator = collate_fn, None
    return twin


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor, outside autograd; any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def is_dtensor(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "_local_tensor")


def plain_if_scalar(tensor: Any) -> Any:
    """A loss over split logits is a DTensor, with the same value on every rank."""
    return tensor.full_tensor() if is_dtensor(tensor) and tensor.numel() == 1 else tensor


def fsdp_group(unit: Any) -> Any:
    """FSDP's record of a sharded module's own parameters; None if it has none."""
    return unit._get_fsdp_state()._fsdp_param_group


def fsdp_pairs(group: Any) -> list[tuple[torch.nn.Parameter, torch.nn.Parameter]]:
    """Each shard, with the whole parameter that stands in for it during a pass. Only once it has been gathered."""
    return [(it.sharded_param, it.unsharded_param) for it in group.fsdp_params]


def fsdp_reduce_scatter(group: Any) -> Any:
    """The one that is in use: FSDP's own, or what `set_custom_reduce_scatter` was given."""
    return group._reduce_scatter_comm


def before_fsdp_reduces(group: Any, callback: Callable[[], None]) -> None:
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


def replace_total_norm(replacement: Callable[..., torch.Tensor]) -> None:
    """Have torch's `clip_grad_norm_` get its norm from `replacement(original, gradients, ...)`."""
    module = torch.nn.utils.clip_grad
    vars(module)["_get_total_norm"] = functools.partial(replacement, module._get_total_norm)


def start_fsdp(root: Any) -> None:
    """Do what the first call of the root does, for methods that call the layers below it directly."""
    root._get_fsdp_state()._lazy_init()


def replace_fsdp_all_reduce(group: Any, add_up: Callable[[torch.Tensor], None]) -> None:
    """Have `add_up` sum a hybrid's shards in place. FSDP's own hook would only run after its all-reduce."""
    size = group.mesh_info.replicate_process_group.size

    class StandIn:
        def size(self) -> Any:
            return size()

        def allreduce(self, tensors: list[torch.Tensor], *_: Any) -> None:
            add_up(*tensors)

    group.mesh_info = copy.copy(group.mesh_info)
    group.mesh_info.replicate_process_group = StandIn()
