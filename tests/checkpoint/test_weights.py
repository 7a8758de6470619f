import os
from pathlib import Path
from unittest.mock import patch

import pytest
import safetensors.torch
import torch
from torch import nn

import dtf
from dtf.checkpoint.torch import tensor_file
from dtf.checkpoint.weights.export import export
from dtf.examples.transformer import GPT, SIZES
from tests.lab import marks
from tests.lab.models import mlp, noisy_net
from tests.lab.ranks import alone, on_ranks


@pytest.mark.slow
@pytest.mark.parametrize("wrapping", ["dtf", "compiled", "ddp", *marks.long("compiled first", "compiled blocks")])
def test_the_file_loads_into_a_plain_model_with_tied_weights(wrapping):
    def job():
        dtf.init()
        os.umask(0o022)
        net = GPT(SIZES["tiny"])
        expected = {name: value.clone() for name, value in net.state_dict().items()}
        if wrapping == "compiled blocks":
            net.blocks[0] = torch.compile(net.blocks[0])
        if wrapping == "ddp":
            model = nn.parallel.DistributedDataParallel(torch.compile(net))
        else:
            model = dtf.DistributedModel(
                torch.compile(net) if wrapping == "compiled first" else net, compile=wrapping == "compiled"
            )
        dtf.save(model, "out/model.safetensors")
        plain = GPT(SIZES["tiny"])
        plain.load_state_dict(safetensors.torch.load_file("out/model.safetensors"))
        torch.testing.assert_close(plain.state_dict(), expected, rtol=0, atol=0)
        net.tokens.weight.data.zero_()
        dtf.load(model, "out/model.safetensors")
        assert net.head.weight is net.tokens.weight
        assert torch.equal(net.head.weight, expected["head.weight"])

    on_ranks(2, job)
    assert [(path.name, path.stat().st_mode & 0o777) for path in Path("out").iterdir()] == [
        ("model.safetensors", 0o644)
    ]


def test_trainable_only():
    def job():
        model = noisy_net().requires_grad_(False)
        model[7].requires_grad_(True).bias.data.fill_(7)
        model[5].running_mean.fill_(5)
        dtf.save(model, "head.safetensors", trainable_only=True)
        other = noisy_net()
        dtf.load(other, "head.safetensors")
        torch.testing.assert_close(other.state_dict(), model.state_dict())

    alone(job)
    weights = {name for name in safetensors.torch.load_file("head.safetensors") if name.endswith(("weight", "bias"))}
    assert weights == {"7.weight", "7.bias"}


def test_files_that_do_not_fit_are_errors_on_every_rank():
    Path("junk").write_text("junk")
    safetensors.torch.save_file(mlp()[:3].state_dict(), "short")

    def job():
        for path, message in [
            ("absent", "Cannot read absent"),
            ("junk", "whole safetensors"),
            ("short", "4.bias is missing"),
        ]:
            with pytest.raises(dtf.DtfError, match=message):
                dtf.load(dtf.DistributedModel(mlp()), path)
        with pytest.raises(dtf.DtfError, match="Cannot write junk/model"):
            dtf.save(mlp(), "junk/model")

    on_ranks(2, job)


def test_a_buffer_of_another_shape_loads_nothing():
    state = {name: value + 1 for name, value in noisy_net().state_dict().items()}
    safetensors.torch.save_file({**state, "5.running_mean": torch.zeros(2)}, "other")
    model = noisy_net()
    with pytest.raises(dtf.DtfError, match="running_mean has shape"):
        dtf.load(model, "other")
    torch.testing.assert_close(model.state_dict(), noisy_net().state_dict())


def test_complex_weights_and_conjugated_views():
    def build(seed):
        torch.manual_seed(seed)
        net = nn.Linear(3, 2, dtype=torch.complex128)
        net.register_buffer("phase", torch.randn((), dtype=torch.complex128).conj())
        net.register_buffer("narrow", torch.randn(3, dtype=torch.complex64).conj())
        return net

    def train(net, optimizer):
        (net(torch.ones(3, dtype=torch.complex128)) * net.phase).abs().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    def job():
        plain, resumed = build(0), build(1)
        optimizers = [torch.optim.Adam(net.parameters()) for net in (plain, resumed)]
        train(plain, optimizers[0])
        dtf.save(plain, "saved.safetensors")
        with dtf.Checkpointer(plain, optimizers[0], directory="run") as checkpointer:
            checkpointer.save(1)
        export("run", "exported.safetensors", "0")
        for file in ("saved.safetensors", "exported.safetensors"):
            dtf.load(loaded := build(2), file)
            torch.testing.assert_close(loaded.state_dict(), plain.state_dict(), rtol=0, atol=0)
            assert torch.equal(torch.view_as_complex(safetensors.torch.load_file(file)["weight"]), plain.weight)
        with dtf.Checkpointer(resumed, optimizers[1], directory="run") as checkpointer:
            checkpointer.resume()
        for net, optimizer in zip((plain, resumed), optimizers, strict=True):
            train(net, optimizer)
        torch.testing.assert_close(resumed.state_dict(), plain.state_dict(), rtol=0, atol=0)

    alone(job)


@pytest.mark.parametrize("from_meta", [False, True])
def test_a_model_is_refused_after_a_failed_load_until_it_is_loaded_again(from_meta):
    class Tied(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(2, 2), nn.Linear(2, 2))
            self[1].weight = self[0].weight

        def generate(self, x):
            return self(x)

    def read_and_cut_short(reader, name, read=tensor_file.Reader.read):
        tensor = read(reader, name)
        os.truncate("cut.safetensors", 8)
        return tensor

    def job():
        dtf.init()
        with torch.device("meta" if from_meta else "cpu"):
            net = Tied()
        model, plain, x = dtf.DistributedModel(net), Tied(), torch.ones(2)
        dtf.save(plain, "whole/")
        for reload in (lambda: dtf.load(model, "whole/"), lambda: model.load_state_dict(plain.state_dict())):
            dtf.save(Tied(), "cut.safetensors")
            cutting = patch.object(tensor_file.Reader, "read", read_and_cut_short)
            with cutting, pytest.raises(dtf.DtfError, match="cut short"):
                dtf.load(model, "cut.safetensors")
            for use in (lambda: model(x), lambda: model.generate(x), lambda: dtf.save(model, "never")):
                with pytest.raises(dtf.DtfError, match="load of it failed"):
                    use()
            reload()
            assert torch.equal(model(x), plain(x))
            dtf.save(model, "again/")

    alone(job)


@pytest.mark.parametrize("how", ["hook", "_load_from_state_dict", "load_state_dict"])
def test_a_layers_own_loading_code_may_drop_and_transpose(how):
    def alter(state):
        del state["0.bias"]
        state["0.weight"] = state["0.weight"].T
        return state

    def method(self, state, *rest, **options):
        return getattr(nn.Module, how)(self, alter(state), *rest, **options)

    def job():
        source = nn.Sequential(nn.Linear(3, 3))
        model = type("Altering", (nn.Sequential,), {how: method})(nn.Linear(3, 3))
        if how == "hook":
            model.register_load_state_dict_pre_hook(lambda _, state, *rest: alter(state) and None)
        bias = model[0].bias.clone()
        dtf.save(source, "model.safetensors")
        dtf.load(model, "model.safetensors")
        assert torch.equal(model[0].weight, source[0].weight.T) and torch.equal(model[0].bias, bias)

    alone(job)
