"""Activation checkpointing acts, under every layout and for Transformers' models too, and changes no result."""

import math

import pytest
import torch

import dtf
from dtf.comm import compat, marks
from dtf.parallel.blocks import main_stack
from tests.lab import layouts
from tests.lab.marks import long
from tests.lab.ranks import on_ranks, run_ranks

OTHERS = {
    "nothing": [],
    "data": [dtf.Data(2)],
    "tensor": [dtf.Tensor(2)],
    "sequence": [dtf.Tensor(2, sequence=True)],
    "context": [dtf.Context(2)],
    "pipeline": [dtf.Pipeline(2)],
}


def train(name, parallelism, prepare):
    """Also returns how often each of this rank's blocks ran in the last step: forward, and in the backward pass."""
    runs = {}

    def note(number, norm):
        if not hasattr(norm.weight, marks.PARITY_WEIGHT):  # The evaluation has its own check of the split.
            runs.setdefault(number, [0, 0])[compat.in_backward()] += torch.is_grad_enabled()

    def make(name):
        model = layouts.build(name)
        for number, block in enumerate(main_stack(model)):
            norm = next(layer for key, layer in block.module.named_modules() if "norm" in key or "ln_" in key)
            norm.register_forward_pre_hook(torch.compiler.disable(lambda norm, _, number=number: note(number, norm)))
        return prepare(model)

    def before_step(number):
        if number == layouts.STEPS - 1:  # The first step also tries the splits.
            runs.clear()

    return layouts.train(name, parallelism, make=make, before_step=before_step), runs


def check(name, parallelism, ranks, prepare=lambda model: model):
    expected = layouts.reference(name)
    for result, runs in on_ranks(ranks, train, name, parallelism, prepare):
        trained = [counts for counts in runs.values() if counts[0]]
        assert len(trained) >= 2 and all(forward == backward for forward, backward in trained), runs
        torch.testing.assert_close(dict(result["state"]), dict(expected["state"]), rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "other", "shards"),
    [
        *[("llama-64", "nothing", 2), ("llama-64", "context", 2)],
        pytest.param("llama-64", "sequence", 2, marks=pytest.mark.slow),
        *(pytest.param("llama-64", other, 1, marks=pytest.mark.slow) for other in ("data", "tensor", "pipeline")),
        *long(*(("llama-64", other, 2) for other in ("data", "tensor", "pipeline"))),
        *long(*((name, other, 2) for name in ("gpt", "gpt2") for other in OTHERS)),
    ],
)
@pytest.mark.slow
def test_every_block_runs_again(name, other, shards):
    parallelism = [dtf.Sharded(shards, activation_checkpointing=True), *OTHERS[other]]
    check(name, parallelism, math.prod(kind.size for kind in parallelism))


@pytest.mark.slow
def test_so_it_does_in_evaluation_mode_in_which_from_pretrained_leaves_a_model():
    check("gpt2", dtf.Sharded(activation_checkpointing=True), 2, lambda model: model.eval())


@pytest.mark.long
def test_so_it_does_when_compiled():
    check("llama-64", dtf.Sharded(activation_checkpointing=True), 2, lambda net: torch.compile(net, backend="eager"))


@pytest.mark.slow
@pytest.mark.parametrize(("other", "has_both"), [("context", False), ("nothing", True), *long(("sequence", False))])
def test_transformers_own_switch_acts_too_and_never_twice(other, has_both):
    def switch_on(model):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return model

    parallelism = [dtf.Sharded(2, activation_checkpointing=has_both), *OTHERS[other]]
    check("llama-64", parallelism, math.prod(kind.size for kind in parallelism), switch_on)


def test_a_call_that_asks_for_a_cache_gets_a_whole_one():
    def job():
        plain, tokens = layouts.build("llama-64"), torch.tensor([[3, 4, 5, 6]])
        model = dtf.DistributedModel(layouts.build("llama-64"), dtf.Sharded(activation_checkpointing=True))
        assert model(tokens).past_key_values is None and model.config.use_cache
        for net in (plain, model):
            cache = net(tokens[:, :3], use_cache=True).past_key_values
            net(tokens[:, 3:], past_key_values=cache).logits.square().sum().backward()
        torch.testing.assert_close(*([p.grad for p in net.parameters()] for net in (plain, model)), rtol=0, atol=1e-12)

    (end,) = run_ranks(1, job)
    assert end.code == 0 and end.stderr.count("keep their activations") == 1, end.stderr


def test_a_models_own_blocks_run_again_beside_those_of_a_transformers_model():
    def job():
        net, runs = layouts.build("gpt"), []
        net.encoder = layouts.build("gpt2", layers=1).transformer
        for norm in (net.blocks[0].mlp_norm, net.encoder.h[0].ln_2):
            norm.register_forward_pre_hook(lambda layer, _: runs.append(layer))
        dtf.DistributedModel(net, dtf.Sharded(activation_checkpointing=True))
        tokens = torch.tensor([[3, 4, 5]])
        (net(tokens).sum() + net.encoder(tokens, use_cache=False).last_hidden_state.sum()).backward()
        return [runs.count(layer) for layer in set(runs)]

    assert on_ranks(1, job) == [[2, 2]]
