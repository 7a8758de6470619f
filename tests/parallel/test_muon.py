"""Muon on sharded matrices, against torch's Muon in one plain process."""

import copy
import sys
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader

import dtf
from tests.lab.language import documents, in_float64, language_model, plain_loss
from tests.lab.marks import long
from tests.lab.models import assert_same, in_order, points, train
from tests.lab.optimizers import Scion
from tests.lab.ranks import alone, on_ranks

HYBRID = [dtf.Data(2), dtf.Sharded(2)]
STEPS = 4


def uneven_net():
    """Six matrices of different shapes. Most do not divide by the ranks, and one leaves ranks with no row."""
    torch.manual_seed(0)
    widths = [6, 17, 8, 11, 1, 5, 3]
    return nn.Sequential(*(nn.Sequential(nn.Linear(*widths[at : at + 2]), nn.Tanh()) for at in range(6)))


def matrices_of(model):
    return [parameter for parameter in model.parameters() if parameter.dim() == 2]


def noting_orthogonalisations():
    module, shapes = sys.modules["torch.optim._muon"], []
    iterate = module._zeropower_via_newtonschulz
    module._zeropower_via_newtonschulz = lambda matrix, *more: shapes.append(matrix.shape) or iterate(matrix, *more)
    return shapes


def plain_loop(parallelism, make_optimizer):
    """The optimizer is never attached. Returns the weights, and what this rank orthogonalised in the last step."""
    model = dtf.DistributedModel(uneven_net(), parallelism) if parallelism else uneven_net()
    optimizer, shapes, loader = make_optimizer(model), noting_orthogonalisations(), DataLoader(points(36), 12)
    for x, y in model.shard(loader) if parallelism else loader:
        shapes.clear()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        model.zero_grad()
    return model.state_dict(), shapes


@pytest.mark.parametrize(
    ("ranks", "parallelism", "options"),
    [
        (3, "sharded", {}),
        pytest.param(4, HYBRID, {"nesterov": False, "ns_steps": 3}, marks=pytest.mark.slow),
        pytest.param(6, [dtf.Data(3), dtf.Sharded(2)], {}, marks=pytest.mark.long),
        pytest.param(2, dtf.Sharded(offload=True), {"adjust_lr_fn": "match_rms_adamw"}, marks=pytest.mark.long),
    ],
)
@pytest.mark.slow
def test_each_matrix_is_orthogonalised_by_one_rank(ranks, parallelism, options):
    def muon(model):
        return torch.optim.Muon(matrices_of(model), lr=0.02, **options)

    states, shapes = zip(*on_ranks(ranks, plain_loop, parallelism, muon), strict=True)
    expected, all_shapes = alone(plain_loop, None, muon)
    assert_same(states, expected, 1e-9)
    assert len(all_shapes) == 6 and sum(map(Counter, shapes), Counter()) == Counter(all_shapes)
    assert max(map(len, shapes)) - min(map(len, shapes)) <= 1


def by_hand(matrices, net):
    rest = [parameter for parameter in net.parameters() if all(parameter is not matrix for matrix in matrices)]
    muon = torch.optim.Muon(matrices, lr=0.02, adjust_lr_fn="match_rms_adamw")
    return muon, torch.optim.AdamW(rest, lr=0.01, weight_decay=0.1)


def decaying(optimizer):
    return LambdaLR(optimizer, lambda step: 1 / (1 + step))


@pytest.mark.slow
def test_muon_with_adamw_resumes_under_other_layouts(tmp_path):
    def reference():
        net = uneven_net()
        optimizers = by_hand(matrices_of(net), net)
        schedulers = [decaying(optimizer) for optimizer in optimizers]
        for x, y in in_order(points(48), 12):
            F.cross_entropy(net(x), y).backward()
            for stepper in (*optimizers, *schedulers):
                stepper.step()
            net.zero_grad()
        return net.state_dict()

    def job(parallelism, last):
        model = dtf.DistributedModel(uneven_net(), parallelism)
        optimizer = dtf.MuonAdamW(model, lr=0.02, adamw={"lr": 0.01})
        scheduler, taken = decaying(optimizer), []
        settings = {"steps": STEPS, "batch_size": 12, "shuffle": False, "directory": tmp_path / "run"}
        run = dtf.Run(points(48), model, optimizer, scheduler, **settings)

        def after_step(step):
            scheduler.step()
            taken.append(step.number)
            if step.number == last:
                run.stop()

        state = train(run, model, optimizer, after_step)
        assert taken[-1] == last and len(taken) <= 2
        for matrix in matrices_of(model) if parallelism == "sharded" else ():
            assert optimizer.state[matrix]["momentum_buffer"].to_local().shape == matrix.to_local().shape
        return state

    on_ranks(3, job, "sharded", 1)
    alone(job, "data", 2)
    assert_same(on_ranks(2, job, "sharded", 3), alone(reference), 1e-9)


def all_in_float64(family):
    """Llama's and Qwen's own norms compute in float32, whose last digit can tip Muon's rounding to bf16."""
    return in_float64(language_model(family))


@pytest.mark.slow
@pytest.mark.parametrize(
    "parallelism", ["sharded", "tensor", *long("data", "context", {"sharded": 2, "tensor": 2})], ids=str
)
@pytest.mark.parametrize("family", ["gpt2", *long("llama", "qwen2")])
def test_packed_training_with_muon_is_that_of_one_process(family, parallelism):
    """Only Muon steps: Adam would blow up the rounding in gradients that are zero in theory, as of a key's bias."""

    def reference():
        net = all_in_float64(family)
        matrices = [p for name, p in net.named_parameters() if p.dim() == 2 and (".h." in name or ".layers." in name)]
        optimizer = by_hand(matrices, net)[0]
        for _ in range(STEPS):
            plain_loss(net, documents()).backward()
            optimizer.step()
            net.zero_grad()
        return dict(net.state_dict())

    def job():
        model, rows = dtf.DistributedModel(all_in_float64(family), parallelism), dtf.pack(documents(), 24)
        optimizer = dtf.MuonAdamW(model, lr=0.02, adamw={"lr": 0.0})
        for step in dtf.Run(rows, model, optimizer, steps=STEPS, batch_size=len(rows), micro_batch_size=2):
            step.forward_backward(dtf.CausalLMLoss())
            optimizer.step()
            optimizer.zero_grad()
        return dict(model.state_dict())

    assert_same(on_ranks(2 if isinstance(parallelism, str) else 4, job), alone(reference), 1e-9)


@pytest.mark.slow
def test_an_overflow_in_fp16_skips_both_updates():
    def job():
        model = dtf.DistributedModel(uneven_net().float(), "sharded", precision="fp16")
        optimizer, states = dtf.MuonAdamW(model), [model.state_dict()]
        for step in dtf.Run(points(), model, optimizer, steps=2, batch_size=8):
            for x, y in step:
                step.backward(F.cross_entropy(model(x.float()), y) * (1e30 if step.number == 0 else 1e-2), len(y))
            optimizer.step()
            optimizer.zero_grad()
            states.append(model.state_dict())
        assert all(torch.equal(states[0][name], states[1][name]) for name in states[0])
        assert not any(torch.equal(states[1][name], states[2][name]) for name in states[0])

    on_ranks(2, job)


@pytest.mark.slow
def test_a_pipeline_gives_muon_the_same_matrices():
    def names_for_muon(model):
        chosen = set(map(id, dtf.MuonAdamW(model).param_groups[0]["params"]))
        return {name for name, parameter in model.named_parameters() if id(parameter) in chosen}

    def job():
        model = dtf.DistributedModel(language_model("llama"), "pipeline")
        model.attach(dtf.MuonAdamW(model))
        return names_for_muon(model)

    first, second = on_ranks(2, job)
    assert len(first | second) == 14 and all(name.endswith("_proj.weight") for name in first | second)


def test_a_model_without_blocks_needs_its_matrices_named():
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    with pytest.raises(dtf.DtfError, match="matrices="):
        dtf.MuonAdamW(net)
    with pytest.raises(dtf.DtfError, match="the model itself"):
        dtf.MuonAdamW(net.parameters())
    with pytest.raises(dtf.DtfError, match="no matrix for Muon"):
        dtf.MuonAdamW(net, matrices=[])
    groups = dtf.MuonAdamW(net, matrices=[net[0].weight]).param_groups
    assert [len(group["params"]) for group in groups] == [1, 3]


def test_a_later_group_has_the_options_of_the_first_of_its_kind():
    made = dtf.MuonAdamW(uneven_net(), muon={"lr": 0.02, "momentum": 0.5}, adamw={"betas": (0.5, 0.6)})
    for optimizer in (copy.deepcopy(made), made):
        layer, (muon, adamw) = nn.Linear(2, 2), optimizer.param_groups
        optimizer.add_param_group({"params": [layer.weight], "use_muon": True})
        optimizer.add_param_group({"params": [layer.bias], "lr": 0.5})
        assert {key: optimizer.param_groups[2][key] for key in muon} == {**muon, "params": [layer.weight]}
        assert {key: optimizer.param_groups[3][key] for key in adamw} == {**adamw, "params": [layer.bias], "lr": 0.5}
        assert (muon["adjust_lr_fn"], muon["lr"], adamw["betas"]) == ("match_rms_adamw", 0.02, (0.5, 0.6))


def test_the_matrices_are_found_inside_torchs_own_wrapper():
    def job():
        dtf.init()
        net = uneven_net()
        chosen = dtf.MuonAdamW(nn.parallel.DistributedDataParallel(net)).param_groups[0]["params"]
        assert list(map(id, chosen)) == list(map(id, matrices_of(net)))

    on_ranks(2, job)


class SharedScion(Scion):
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            updates = dtf.map_matrices(lambda whole: self.direction(whole, None), (p.grad for p in parameters))
            for parameter, update in zip(parameters, updates, strict=True):
                parameter -= group["lr"] * update


@pytest.mark.long
def test_another_optimizer_can_share_out_its_matrices():
    def scion(model):
        return SharedScion(model.parameters())

    assert_same([state for state, _ in on_ranks(4, plain_loop, HYBRID, scion)], alone(plain_loop, None, scion)[0])
