"""Each private name of torch that dtf uses still exists, and means what dtf takes it to mean."""

import pickle
import re
import warnings
from importlib import import_module
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import nn
from torch.optim import lr_scheduler
from torch.overrides import TorchFunctionMode

from dtf.comm import compat, mpi
from tests.lab.ranks import alone


def in_a_group(check):
    """Run `check` in a process of its own, as the only rank of a Gloo group."""

    def job():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        check()

    alone(job)


def test_every_wrapper_is_tested_here():
    public = re.findall(r"^(?:def )?([a-zA-Z]\w*)(?:\(| =|:|,)", Path(compat.__file__).read_text(), re.MULTILINE)
    tested = set(re.findall(r"\bcompat\.(\w+)", Path(__file__).read_text()))
    assert len(public) > 50 and not set(public) - tested


def test_operations_on_lists():
    values = [torch.ones(2)]
    compat.multiply_all(values, 3)
    compat.add_all(values, [torch.ones(2)])
    assert values[0].tolist() == [4, 4]
    compat.zero_all(values)
    assert not values[0].any()
    compat.copy_all(values, [torch.ones(2)])
    assert values[0].all()


def test_a_dispatch_mode_sees_a_cast():
    seen, values = [], torch.ones(2)

    class Recorder(compat.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    with Recorder():
        values.half()
    assert len(seen) == 1 and seen[0] is compat.CAST_OP


def test_torch_function_can_be_turned_off():
    class Subclass(torch.Tensor):
        pass

    class Refusing(TorchFunctionMode):
        def __torch_function__(self, *_, **__):
            raise AssertionError

    value = torch.ones(2).as_subclass(Subclass)
    with compat.DisableTorchFunctionSubclass():
        assert type(value + 1) is torch.Tensor
    with Refusing(), compat.DisableTorchFunction():
        torch.ones(2)
    compat.mark_as_parameter(value)
    assert isinstance(value, nn.Parameter)


def test_a_device_block_enters_a_device_context(monkeypatch):
    assert import_module("torch.utils._device").DeviceContext is compat.DeviceContext  # As `early` finds it.
    devices = []
    construct = compat.DeviceContext.__init__
    monkeypatch.setattr(
        compat.DeviceContext, "__init__", lambda self, device: devices.append(device) or construct(self, device)
    )
    with torch.device("cpu"):
        assert devices == [torch.device("cpu")]


@pytest.mark.slow
def test_is_profiling():
    def job():
        assert not compat.is_profiling()
        with torch.autograd.profiler.profile():
            assert compat.is_profiling()

    alone(job)


def test_was_seeded():
    def job():
        assert not compat.was_seeded()
        torch.manual_seed(2**63)
        assert compat.was_seeded()

    alone(job)


def test_skip_groups_and_split_color():
    def check():
        number = int(dist.new_group([0]).group_name)
        compat.skip_groups(3)
        assert dist.new_group([0]).group_name == str(number + 4)
        assert compat.split_color((0, 1)) == compat.split_color([0, 1]) != compat.split_color([2, 3])

    in_a_group(check)


def test_process_groups():
    def check():
        world, other, out = dist.group.WORLD, dist.new_group([0]), torch.zeros(2)
        compat.all_gather_into(out, torch.ones(2))
        compat.reduce_scatter_into(out, 2 * out)
        assert out.tolist() == [2, 2]
        assert compat.group_name(other) == other.group_name
        assert isinstance(pickle.loads(compat.dump_flight_recorder("gloo")), dict)
        with compat.no_device_bound():
            assert world.bound_device_id is None
        with compat.default_group(other):
            assert dist.group.WORLD is other
        assert dist.group.WORLD is world
        compat.replace_default_group(other, 1)
        assert dist.group.WORLD is other and dist.get_process_group_ranks(other) == [0]

    in_a_group(check)


def test_a_future_becomes_a_work():
    future = torch.futures.Future()
    future.set_result([torch.ones(1)])
    assert compat.work_of(future).wait()


def test_the_mpi_group_overrides_methods_that_exist():
    for names in (("all_gather_single", "_allgather_base"), ("reduce_scatter_single", "_reduce_scatter_base")):
        assert all(name in vars(mpi.MPIProcessGroup) for name in names)
        assert any(hasattr(dist.ProcessGroup, name) for name in names)


def test_tensors_without_data():
    with compat.tensors_without_data():
        huge = torch.empty(1 << 50)
    assert huge.device.type == "cpu" and huge.untyped_storage().device.type == "meta"


def test_the_running_backward_pass():
    used, unused, events = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2)), []
    middle, elsewhere = used * 2, unused * 2
    loss = middle.sum()

    def hook(_):
        assert compat.in_backward() and compat.backward_id() >= 0
        assert compat.backward_reaches(used) and not compat.backward_reaches(unused)
        assert compat.backward_runs(middle.grad_fn) and not compat.backward_runs(elsewhere.grad_fn)
        compat.after_backward(lambda: events.append(used.grad.tolist()))

    loss.register_hook(hook)
    loss.backward()
    assert events == [[2, 2]] and not compat.in_backward()


def test_the_nodes_of_a_graph():
    number = compat.next_node_number()
    product = torch.ones(2, requires_grad=True) * torch.full((2,), 3.0)
    assert compat.node_number(product.grad_fn) == number
    assert compat.saved(product.grad_fn, "other").tolist() == [3, 3]
    assert compat.is_scalar_output(product.sum().grad_fn, 0) and not compat.is_scalar_output(product.grad_fn, 0)
    node = F.cross_entropy(product[None], torch.tensor([1])).grad_fn
    names = ("reduction", "target", "total_weight", "weight", "ignore_index")
    assert [compat.saved(node, name) for name in names[:4]] == [1, 1, 1, None]
    assert compat.saved(node, names[4]) % 2**64 == -100 % 2**64


def test_versions_views_and_storages():
    tensor = torch.ones(2)
    version, sharing = compat.version(tensor), compat.tensors_sharing(tensor)
    view = tensor.add_(1)[:1]
    assert (compat.version(tensor), compat.tensors_sharing(tensor)) == (version + 1, sharing + 1)
    assert compat.is_view(view) and not compat.is_view(tensor)
    assert compat.view_base(view) is tensor and compat.view_base(tensor) is tensor


def test_the_tables_of_a_module():
    norm, proxy = nn.BatchNorm1d(2), nn.Module()
    norm.register_buffer("cache", torch.ones(1), persistent=False)
    model = nn.Sequential(norm, norm)
    assert isinstance(norm, compat.BatchNorm)
    assert compat.child_table(model) == {"0": norm, "1": norm}
    assert compat.parameter_table(norm)["weight"] is norm.weight and compat.buffer_table(norm)["cache"] is norm.cache
    assert compat.is_non_persistent(norm, "cache") and not compat.is_non_persistent(norm, "running_mean")
    assert len(compat.stored_buffers(norm)) == 3
    compat.share_tables(proxy, model)
    assert list(proxy.children()) == [norm]
    compat.share_tables(proxy, norm)
    assert proxy.weight is norm.weight
    before = compat.outline([model, norm])
    norm.bias.requires_grad_(False)
    assert compat.outline([model, norm]) != before
    assert not compat.has_forward_pre_hook(norm, print)
    norm.register_forward_pre_hook(print, with_kwargs=True)
    assert compat.has_forward_pre_hook(norm, print)


def test_the_internals_of_layers():
    assert all(map(hasattr, (nn.Linear, nn.MultiheadAttention), compat.RESET_METHODS))
    for normalise in (nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm):
        layers = normalise(nn.Linear(2, 2)).modules()
        found = [compat.is_spectral_norm_vector(layer, key) for layer in layers for key in compat.buffer_table(layer)]
        assert found == [True, True]
    assert len(compat.sized_when_loaded(nn.LazyLinear(2))) == 2 and not compat.sized_when_loaded(nn.BatchNorm1d(2))


def test_load_state_dict():
    source, target, hooked = nn.Sequential(nn.Linear(2, 2)), nn.Sequential(nn.Linear(2, 2)), []
    target.register_load_state_dict_post_hook(lambda _, unmatched: hooked.append(unmatched.missing_keys))
    compat.load_state_dict(target, source.state_dict())
    assert torch.equal(target[0].weight, source[0].weight) and hooked == [[]]
    with pytest.raises(RuntimeError, match="size mismatch"):
        compat.load_state_dict(target, {"0.bias": torch.ones(3)})


def test_customises_loading():
    layer = nn.Linear(2, 2)
    assert compat.customises_loading(nn.BatchNorm1d(2)) and not compat.customises_loading(layer)
    layer.register_load_state_dict_pre_hook(print)
    assert compat.customises_loading(layer)


def test_without_tf32():
    def job():
        torch.set_float32_matmul_precision("high")
        matmul = import_module("torch.backends.cuda").matmul  # `torch.backends` cannot be pickled with the job.
        with compat.without_tf32():
            assert matmul.fp32_precision == "ieee" if hasattr(matmul, "fp32_precision") else not matmul.allow_tf32
        assert matmul.allow_tf32

    alone(job)


def test_optimizers():
    parameter, events = nn.Parameter(torch.ones(1)), []
    assert compat.skips_steps_on_device(torch.optim.AdamW([parameter], fused=True))
    assert not compat.skips_steps_on_device(torch.optim.AdamW([parameter]))
    optimizer, parameter.grad = torch.optim.SGD([parameter], lr=1), torch.ones(1)
    optimizer.register_step_post_hook(lambda *_: events.append("hook"))
    compat.step_without_hooks(optimizer)
    assert parameter.item() == 0 and not events
    compat.as_step_of(optimizer, lambda _: events.append("body"))
    assert events == ["body", "hook"]

    optimizer = torch.optim.SGD([parameter], lr=1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    compat.count_as_stepped(optimizer)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scheduler.step()


def test_replace_total_norm():
    def job():
        compat.replace_total_norm(lambda original, gradients, *more: original(gradients, *more) + 10)
        parameter = nn.Parameter(torch.ones(1))
        parameter.grad = torch.ones(1)
        assert nn.utils.clip_grad_norm_([parameter], 1.0) == 11

    alone(job)


def test_muons_update_can_be_replaced_and_made_of_its_parts():
    def job():
        parameter, expected = nn.Parameter(torch.zeros(5, 3)), []
        parameter.grad = torch.randn(5, 3)

        def update(original, parameters, gradients, momenta, **group):
            rate = compat.muon_rate(group["lr"], group["adjust_lr_fn"], parameter.shape)
            expected.append(-rate * compat.orthogonalise_as_muon(gradients[0], group).double())
            original(parameters, gradients, momenta, **group)

        compat.replace_muon_update(update)
        torch.optim.Muon([parameter], lr=1.0, momentum=0.0).step()
        torch.testing.assert_close([parameter.detach()], expected)

    alone(job)


def test_a_copy_of_a_loader_has_no_workers():
    loader = torch.utils.data.DataLoader([1, 2], batch_size=2)
    assert "_iterator" in vars(loader)
    assert list(compat.with_collate_fn(loader, sum)) == [3]


def test_checkpoints_not_reentrant():
    x = torch.ones(2, requires_grad=True)
    with compat.checkpoints_not_reentrant(lambda: True):
        assert torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=True).grad_fn.name() == "SinBackward0"


@pytest.mark.parametrize("is_reentrant", [True, False])
def test_checkpoints_skipped(is_reentrant):
    x, calls = torch.ones(2, requires_grad=True), []
    with compat.checkpoints_skipped():
        y = torch.utils.checkpoint.checkpoint(lambda x: calls.append(x) or x.sin(), x, use_reentrant=is_reentrant)
    y.sum().backward()
    assert len(calls) == 1 and x.grad.equal(x.cos())


def test_dtensors():
    def check():
        from torch.distributed.tensor import DTensor

        plain = torch.ones(1, requires_grad=True)
        spread = DTensor.from_local(plain, dist.init_device_mesh("cpu", (1,)))
        assert compat.is_dtensor(spread) and not compat.is_dtensor(plain)
        assert type(compat.local(spread)) is torch.Tensor and not compat.is_dtensor(compat.plain_if_scalar(spread))
        assert spread.grad_fn.name() == compat.FROM_LOCAL_NODE
        assert spread.to_local().grad_fn.name() == compat.TO_LOCAL_NODE

    in_a_group(check)


def test_fsdp():
    def check():
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(nn.Linear(2, 2), mesh=dist.init_device_mesh("cpu", (1,)))
        group, shard, held, events = compat.fsdp_group(model), model.weight, [True], []
        compat.start_fsdp(model)
        assert callable(compat.fsdp_reduce_scatter(group).allocate)
        compat.before_fsdp_reduces(group, lambda: events.append("reduce"))
        compat.skip_fsdp_cleanup_while(group, lambda: bool(held))
        model(torch.ones(2)).sum().backward()
        sharded, whole = compat.fsdp_pairs(group)[0]
        assert sharded is shard and whole.grad is not None and shard.grad is None and not events
        held.clear()
        compat.set_fsdp_gradients(group, [torch.full_like(whole, 7), None])
        whole.grad = None
        compat.end_fsdp_backward(model)
        assert compat.local(shard.grad).eq(7).all() and events == ["reduce"]

    in_a_group(check)


def test_fsdp_gathers_integers_as_they_are():
    def check():
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        model, seen, mesh = nn.Linear(2, 2), [], dist.init_device_mesh("cpu", (1,))
        model.codes = torch.nn.Parameter(torch.arange(4, dtype=torch.uint8), requires_grad=False)
        with compat.fsdp_taking_integers(model):
            fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        model.register_forward_pre_hook(lambda *_: seen.extend([model.weight.dtype, model.codes.dtype]))
        model(torch.ones(2))
        assert seen == [torch.bfloat16, torch.uint8]
        assert model.weight.requires_grad and torch.nn.Parameter(torch.ones(1)).requires_grad

    in_a_group(check)


def test_the_all_reduce_of_hybrid_fsdp():
    def check():
        from torch.distributed.fsdp import fully_shard

        mesh = dist.init_device_mesh("cpu", (1, 1), mesh_dim_names=("data", "sharded"))
        model = fully_shard(nn.Linear(2, 2), mesh=mesh)
        model.set_force_sum_reduction_for_comms(True)
        compat.replace_fsdp_all_reduce(compat.fsdp_group(model), lambda gradients: gradients.fill_(7))
        model(torch.ones(2)).sum().backward()
        assert compat.local(model.bias.grad).tolist() == [7, 7]

    in_a_group(check)


def test_the_wrapper_of_a_compiled_module():
    compat.import_compiler()
    model = nn.Linear(2, 2)
    compiled = torch.compile(model, backend="eager", dynamic=True)
    assert compat.uncompiled(compiled) is model and compat.uncompiled(model) is model
    options = compat.compile_options(compiled)
    assert options["dynamic"] is True and options["backend"].__name__ == "eager"


def test_graphs_cut_every():
    with compat.graphs_cut_every(1 << 21):
        assert nn.parallel.DistributedDataParallel._get_active_ddp_module().bucket_bytes_cap == 1 << 21


@pytest.mark.slow
def test_inductor():
    options = compat.compile_options(torch.compile(nn.Linear(2, 2), mode="reduce-overhead"))
    assert options["options"]["triton.cudagraphs"]
    import_module("torch._inductor.cudagraph_trees")
    assert not compat.uses_cuda_graphs(torch.device("cuda", 0))


@pytest.mark.slow
def test_the_nodes_of_compiled_code():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, gradient):
            return 2 * gradient

    def job():
        x = torch.ones(2, requires_grad=True)
        assert torch.compile(lambda x: x.sin(), backend="aot_eager")(x).grad_fn.name() == compat.COMPILED_NODE
        assert (
            torch.compile(lambda x: Double.apply(x), backend="eager")(x).grad_fn.name() == compat.TRACED_FUNCTION_NODE
        )

    alone(job)


def test_a_compiled_models_names_are_those_of_the_plain_one():
    compiled = torch.compile(model := nn.Linear(2, 2), backend="eager")
    assert list(compiled.state_dict()) != list(model.state_dict())
    assert [*map(compat.uncompiled_name, compiled.state_dict())] == list(model.state_dict())


def test_every_kind_of_hook_is_listed():
    layer, hooks = nn.Linear(2, 2), [lambda *_: None for _ in range(6)]
    assert compat.hooks_on(layer) == compat.hooks_on(layer.weight) == []
    layer.register_forward_pre_hook(hooks[0])
    layer.register_forward_hook(hooks[1])
    layer.register_full_backward_pre_hook(hooks[2])
    layer.register_full_backward_hook(hooks[3])
    layer.weight.register_hook(hooks[4])
    layer.weight.register_post_accumulate_grad_hook(hooks[5])
    assert compat.hooks_on(layer) + compat.hooks_on(layer.weight) == hooks


def test_the_schedulers_inside_another_are_found():
    optimizer = torch.optim.SGD(nn.Linear(2, 2).parameters(), lr=1)
    inner = [lr_scheduler.ConstantLR(optimizer), lr_scheduler.StepLR(optimizer, 1)]
    for outer in (lr_scheduler.SequentialLR(optimizer, inner, [1]), lr_scheduler.ChainedScheduler(inner)):
        assert list(compat.inner_schedulers(outer)) == inner
        assert len(outer.state_dict()[compat.INNER_SCHEDULERS]) == 2
    assert not compat.inner_schedulers(inner[0])
    assert inner[0].state_dict()[compat.LAST_RATES] == inner[0].get_last_lr()


def test_a_gradient_hook_knows_the_running_node():
    doubled, seen = torch.ones(1, requires_grad=True) * 2, []
    doubled.grad_fn.register_hook(lambda *_: seen.append(compat.running_node_number()))
    doubled.sum().backward()
    assert seen == [compat.node_number(doubled.grad_fn)] and compat.running_node_number() is None


def test_operators_that_write_in_place_or_multiply_groups_are_known():
    aten = torch.ops.aten
    assert compat.is_in_place(aten.add_.Tensor) and not compat.is_in_place(aten.add.Tensor)
    assert compat.is_grouped_mm(aten._grouped_mm.default) and not compat.is_grouped_mm(aten.mm.default)


def test_a_layer_sees_its_version_in_a_rebuilt_state():
    layer, seen = nn.BatchNorm1d(2), []
    layer.register_load_state_dict_pre_hook(lambda _, state, prefix, metadata, *rest: seen.append(metadata["version"]))
    layer.load_state_dict(compat.with_versions_of(dict(layer.state_dict()), layer.state_dict()))
    assert seen == [2]


def test_a_copy_has_no_hooks_and_tables_of_its_own():
    model = nn.Sequential(nn.Identity())
    model.register_forward_hook(lambda *_: 1 / 0)
    model.compile(backend="eager")
    copy = compat.copy_without_hooks(model, lambda _: True)
    parameters, buffers, children = compat.parameter_table(copy), compat.buffer_table(copy), compat.child_table(copy)
    parameters["scale"], buffers["count"], children["0"] = nn.Parameter(torch.ones(1)), torch.ones(1), nn.ReLU()
    assert copy(-torch.ones(1)) == 0
    assert list(copy.state_dict()) == ["scale", "count"]
    assert not model.state_dict() and isinstance(model[0], nn.Identity)


def test_torchs_clipping_scales_each_mesh_apart(monkeypatch):
    module, calls = torch.nn.utils.clip_grad, []
    monkeypatch.setattr(module, "_clip_grads_with_norm_", lambda parameters, *_: calls.append(len(parameters)))
    compat.clip_each_mesh_apart()
    parameters = [torch.nn.Parameter(torch.ones(1)) for _ in range(3)]
    parameters[1].device_mesh = "another"
    torch.nn.utils.clip_grad_norm_(parameters, 1.0)
    assert calls == [2, 1]
