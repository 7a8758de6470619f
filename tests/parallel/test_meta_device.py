"""A model that is built on the meta device gets the values that its `__init__` gives it on a real one."""

import copy
import gc
import math
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import dtf
from dtf.checkpoint.torch import pieces
from dtf.comm import deferred_init
from dtf.comm.replay import Call
from tests.lab import layouts
from tests.lab.marks import long
from tests.lab.ranks import alone, on_ranks


def on_meta(build, *args):
    with torch.device("meta"):
        return build(*args)


def tensors_of(module):
    return {name: tensor.detach() for name, tensor in [*module.named_parameters(), *module.named_buffers()]}


def wrapped(module):
    dtf.DistributedModel(module)
    assert not pieces.unset(module)
    return module


def assert_like_real(module, build):
    """Elements that are the same in each real build must be equal, and the others of the same distribution."""
    builds = []
    for seed in (11, 12):
        torch.manual_seed(seed)
        builds.append(tensors_of(build()))
    ours, (real, other) = tensors_of(module), builds
    assert ours.keys() == real.keys()
    for name, tensor in ours.items():
        assert (tensor.dtype, tensor.shape) == (real[name].dtype, real[name].shape), name
        is_constant = real[name] == other[name]
        if is_constant.double().mean() < 0.02:  # Draws of low precision can be equal by chance.
            is_constant.zero_()
        assert tensor[is_constant].equal(real[name][is_constant]), name
        if count := int((~is_constant).sum()):
            drawn, expected = (values[~is_constant].double().sort().values for values in (tensor, real[name]))
            distance = (torch.searchsorted(expected, drawn) - torch.arange(count)).abs().max() / count
            assert distance < 2.5 * math.sqrt(2 / count), name  # Kolmogorov and Smirnov's test.


def customise(net):
    nn.init.zeros_(net.zeroed.weight)
    net.zeroed.bias.data.zero_()
    net.drawn.weight.data.normal_(1.0, 0.01)
    nn.init.trunc_normal_(net.truncated.weight, std=2.0, a=0.0, b=1.0)
    nn.init.orthogonal_(net.orthogonal.weight, gain=3.0)
    nn.init.dirac_(net.convolution.weight)
    with torch.no_grad():
        net.scaled.weight.mul_(10)
        net.scaled.weight[:, :3] = 7.0
        net.scaled.weight[[1, 4]] = torch.arange(32.0)
        net.scaled.bias[8:16].fill_(1)
        net.copied.weight.copy_(net.drawn.weight.T)
        net.drawn.weight.add_(1)
    net.copied.bias.data = net.copied.bias.new_tensor(list(range(32)))
    net.narrow.to(torch.bfloat16)
    net.twin = copy.deepcopy(net.truncated)
    return net


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("zeroed", "drawn", "truncated", "orthogonal", "scaled", "copied", "narrow"):
            setattr(self, name, nn.Linear(32, 32))
        self.convolution = nn.Conv1d(4, 4, 3)


class ZeroLinear(nn.Linear):
    def __init__(self, **options):
        super().__init__(32, 32, **options)
        self.weight = nn.Parameter(torch.zeros(32, 32, **options))


class Assorted(Plain):
    def __init__(self):
        super().__init__()
        customise(self)
        self.lazy = nn.LazyLinear(32)
        self.lazy(torch.ones(32))
        self.gain, self.zero = nn.Parameter(torch.ones(32) * 1e-5), ZeroLinear()
        self.head, self.tokens = nn.Linear(32, 64, bias=False), nn.Embedding(64, 32, padding_idx=2)
        self.head.weight = self.tokens.weight
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 32, batch_first=True), 2)
        self.recurrent = nn.LSTM(16, 16)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(32, 32))
        angles = torch.outer(torch.arange(8.0), 1 / 100 ** (torch.arange(0, 8, 2) / 8))
        self.register_buffer("rotary", torch.polar(torch.ones_like(angles), angles).conj(), persistent=False)
        self.register_buffer("mask", torch.ones(8, 8, dtype=torch.bool).tril().view(1, 8, 8))
        self.register_buffer("listed", torch.tensor([[1, 2], [3, 4]]).T)
        self.register_buffer("from_numpy", torch.as_tensor(np.linspace(0, 1, 5)).float())
        self.register_buffer("real_parts", torch.view_as_real(self.rotary.conj())[1:])
        self.register_buffer("factor", torch.linalg.cholesky(torch.eye(3) + 1))
        self.norm = nn.BatchNorm1d(4)
        self.norm(torch.arange(8.0).view(2, 4))
        self.norm_twin, self.alias = copy.deepcopy(self.norm), nn.Parameter(self.drawn.weight)


class NanoGPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.lm_head = nn.Embedding(64, 32), nn.Linear(32, 64, bias=False)
        self.h = nn.ModuleList(nn.ModuleDict({"c_fc": nn.Linear(32, 32), "c_proj": nn.Linear(32, 32)}) for _ in "ab")
        self.wte.weight = self.lm_head.weight
        self.apply(self._init_weights)
        for name, parameter in self.named_parameters():
            if name.endswith("c_proj.weight"):
                nn.init.normal_(parameter, std=0.002)

    def _init_weights(self, layer):
        if isinstance(layer, nn.Linear | nn.Embedding):
            nn.init.normal_(layer.weight, std=0.02)


def unseeded(name):
    """`layouts.build` without its seed, by which two real builds would be equal."""
    with torch.random.fork_rng(), torch.device("cpu"):
        model = layouts.build(name)
    return type(model)(model.config)


class AroundTransformers(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.body, self.value = unseeded(name), nn.Linear(32, 32)
        nn.init.zeros_([layer for layer in self.body.modules() if hasattr(layer, "weight")][3].weight)


BUILDS = {
    "assorted": Assorted,
    "nanogpt": NanoGPT,
    "llama": lambda: AroundTransformers("llama"),
    "gpt2": lambda: AroundTransformers("gpt2"),
}


@pytest.mark.parametrize("name", ["assorted", "nanogpt", "llama", *long("gpt2")])
def test_the_values_are_those_of_a_real_device(name):
    alone(lambda: assert_like_real(wrapped(on_meta(BUILDS[name])), BUILDS[name]))


def test_changes_after_the_block_count_too():
    def job():
        net = wrapped(customise(on_meta(Plain)))
        assert_like_real(net, lambda: customise(Plain()))
        assert net.twin.weight.equal(net.truncated.weight)
        assert (net.copied.weight + 1).equal(net.drawn.weight.T)
        torch.testing.assert_close(net.orthogonal.weight @ net.orthogonal.weight.T, 9 * torch.eye(32))

    alone(job)


def test_a_cast_after_the_block_keeps_buffers_and_copies():
    alone(lambda: assert_like_real(wrapped(on_meta(Assorted).float()), lambda: Assorted().float()))


def test_models_are_equal_where_real_ones_would_be():
    def job():
        dtf.init()
        first, second = on_meta(NanoGPT), on_meta(NanoGPT)
        models = [first, copy.deepcopy(first), second]
        for _ in range(2):
            torch.manual_seed(5)
            models.append(on_meta(NanoGPT))
        for _ in range(2):
            models.append(on_meta(NanoGPT))
            nn.init.normal_(models[-1].wte.weight, generator=torch.Generator().manual_seed(3))
        return [wrapped(model).wte.weight.sum().item() for model in models]

    sums = alone(job)
    assert [sums.index(total) for total in sums] == [0, 0, 2, 3, 3, 5, 5]


def test_ranks_that_are_seeded_apart_get_the_values_of_rank_0():
    def build():
        net = nn.Sequential(*(nn.Linear(4, 4) for _ in range(2)))
        net[0].bias.data.fill_(random.random())
        net[1].bias.data.copy_(torch.from_numpy(np.random.rand(4)))
        return net

    def job(layout):
        dtf.init(seed=dtf.init().rank)
        return dict(dtf.DistributedModel(on_meta(build), layout).state_dict())

    expected = alone(job, "data")
    for state in on_ranks(2, job, "data") + on_ranks(2, job, "sharded"):
        torch.testing.assert_close(state, expected, rtol=0, atol=0)


def test_plain_attributes_get_their_values():
    def build():
        net = nn.Linear(4, 4)
        net.scale, net.masks = torch.arange(4.0) + 1, {"causal": [torch.ones(2, 2).tril()]}
        net.first_weight = net.weight.detach().clone()
        return net

    def job():
        net, real = wrapped(on_meta(build)), build()
        torch.testing.assert_close([net.scale, net.masks, net.first_weight], [real.scale, real.masks, net.weight])
        for tensor, advice in [(torch.ones(2, device="meta"), "not known"), (None, "is a view")]:
            net = on_meta(build)
            net.extra = net.weight.T if tensor is None else tensor
            with pytest.raises(dtf.DtfError, match=f"model.extra .*{advice}"):
                dtf.DistributedModel(net)

    alone(job)


def test_initialisers_stand_in_only_where_nothing_else_has_set_values():
    def job():
        net = nn.ModuleDict({name: nn.Linear(32, 32, device="meta") for name in ("untouched", "zeroed", "source")})
        nn.init.zeros_(net.zeroed.weight)
        net.update({"replaced": ZeroLinear(device="meta"), "moved": nn.Linear(2, 2, bias=False).to("meta")})
        with torch.device("meta"):
            net.update({"copied": nn.Linear(32, 32), "blank": nn.Linear(32, 32), "partly": nn.Linear(32, 32)})
            net.copied.weight.data.copy_(net.source.weight)
            net.blank.weight, net.partly.weight = (nn.Parameter(torch.empty(32, 32)) for _ in range(2))
            net.partly.weight.data[0] = 1
        model = dtf.DistributedModel(net)
        assert pieces.unset(net) == {f"{name}.weight" for name in ("zeroed", "replaced", "moved", "copied", "partly")}
        with pytest.raises(dtf.DtfError, match=r"copied\.weight was built on the meta device"):
            model(torch.ones(32))
        for layer in (net.untouched, net.blank):
            assert_like_real(layer, lambda: nn.Linear(32, 32))

    alone(job)


@pytest.mark.slow
def test_lora_starts_as_its_config_says():
    def job():
        import peft

        def adapt(net, **options):
            config = peft.LoraConfig(r=16, target_modules=["q_proj"], modules_to_save=["lm_head"], **options)
            return peft.get_peft_model(net, config)

        def both(**options):
            return on_meta(lambda: adapt(unseeded("llama"), **options)), adapt(on_meta(unseeded, "llama"), **options)

        for kind in (True, False, "gaussian", "orthogonal"):
            for net in both(init_lora_weights=kind):
                assert_like_real(wrapped(net), lambda kind=kind: adapt(unseeded("llama"), init_lora_weights=kind))
                head = net.base_model.model.lm_head
                assert head.modules_to_save.default.weight.equal(head.original_module.weight)
        torch.set_default_dtype(torch.float32)
        pissa = on_meta(lambda: adapt(unseeded("llama"), init_lora_weights="pissa"))
        for net, part in [(pissa, "lora_A"), *((net, "lora_magnitude") for net in both(use_dora=True))]:
            dtf.DistributedModel(net)
            assert any(part in name for name in pieces.unset(net))

    alone(job)


def test_transformers_own_ways_to_fill_a_model_still_work():
    def job():
        import transformers

        layouts.build("llama").model.save_pretrained("body")
        loaded = transformers.AutoModelForSequenceClassification.from_pretrained("body", num_labels=32)
        assert {type(parameter) for parameter in loaded.parameters()} == {nn.Parameter}
        assert loaded.score.weight.std().item() == pytest.approx(loaded.config.initializer_range, rel=0.2)
        by_hand = on_meta(unseeded, "llama").to_empty(device="cpu")
        by_hand.init_weights()
        assert_like_real(by_hand, lambda: unseeded("llama"))

    alone(job)


@pytest.mark.slow
def test_other_uses_of_the_meta_device_still_work():
    class Tagged(nn.Parameter):
        pass

    def job():
        from accelerate.utils import set_module_tensor_to_device

        assert type(on_meta(lambda: Tagged(torch.ones(2)))) is Tagged
        layer = on_meta(nn.Linear, 2, 2)
        layer(torch.ones(2, device="meta")).sum().backward()
        assert pickle.loads(pickle.dumps(layer)).weight.is_meta
        set_module_tensor_to_device(layer, "weight", "cpu", torch.ones(2, 2))
        assert type(layer.weight) is nn.Parameter and layer.weight.requires_grad

    alone(job)


def test_records_are_freed_with_their_tensors():
    def job():
        net = on_meta(Assorted)
        assert len(deferred_init._records) > 50
        del net
        gc.collect()
        return len(deferred_init._records), sum(type(thing) is Call for thing in gc.get_objects())

    assert alone(job) == (0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["torch, dtf", *long("dtf, torch")])
def test_a_script_need_not_call_init_first(imports):
    script = (
        f"import {imports}\n"
        "with torch.device('meta'): net = torch.nn.Linear(2, 2); net.weight.data.fill_(3)\n"
        "assert dtf.DistributedModel(net).module.weight.eq(3).all()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
