"""MovingAverage, against torch's AveragedModel in one plain process."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import dtf
from tests.lab.language import VOCABULARY, language_model
from tests.lab.models import assert_same, mlp
from tests.lab.ranks import alone, on_ranks

STEPS, DECAY = 4, 0.7


def tied_gpt2():
    net = language_model("gpt2", use_cache=False)
    net.transformer.wpe.requires_grad_(False)
    return net


def with_lora():
    import peft

    return peft.get_peft_model(tied_gpt2(), peft.LoraConfig(r=2, target_modules=["c_attn"], init_lora_weights=False))


def tokens():
    return torch.randint(VOCABULARY, (4, 8), generator=torch.Generator().manual_seed(0))


def loss_of(output, _):
    return F.softplus(output.logits).mean()


def reference(build):
    net = build()
    optimizer = torch.optim.SGD(net.parameters(), 0.5)
    average = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(DECAY))
    for _ in range(STEPS):
        loss_of(net(tokens()), None).backward()
        optimizer.step()
        optimizer.zero_grad()
        average.update_parameters(net)
    return dict(net.state_dict()), dict(average.module.state_dict()), loss_of(average(tokens()), None).item()


def averaging(build, parallelism, folder, last):
    model = dtf.DistributedModel(build(), parallelism)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    run = dtf.Run(tokens(), model, optimizer, steps=STEPS, batch_size=4, directory=folder / "run")
    run.state["average"] = average = dtf.MovingAverage(model, DECAY)
    losses = []
    for step in run:
        step.forward_backward(loss_of)
        optimizer.step()
        optimizer.zero_grad()
        average.update()
        with average.applied():
            losses.append(run.evaluate(tokens(), loss_of))
        if step.number == last:
            run.stop()
    assert len(losses) == 2
    dtf.save(average, folder / "average.safetensors")
    dtf.save(average, folder / "pretrained")
    return dict(model.state_dict()), losses[-1]


def check_resumed(build, first, second, folder):
    on_ranks(first[0], averaging, build, first[1], folder, 1)
    states, losses = zip(*on_ranks(second[0], averaging, build, second[1], folder, None), strict=True)
    trained, averaged, loss = alone(reference, build)
    assert_same(states, trained, 1e-9)
    assert_same([load_file(folder / "average.safetensors")], averaged, 1e-9)
    assert losses[0] == pytest.approx(loss, abs=1e-9)
    return averaged


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((2, "pipeline"), (2, dtf.Sharded(reshard_after_forward=False))),
        ((2, "tensor"), (2, "pipeline")),
        pytest.param((3, "sharded"), (2, "data"), marks=pytest.mark.long),
        pytest.param((2, "context"), (2, "tensor"), marks=pytest.mark.long),
        pytest.param(
            (4, [dtf.Sharded(2), dtf.Tensor(2)]), (4, [dtf.Pipeline(2), dtf.Sharded(2)]), marks=pytest.mark.long
        ),
    ],
)
def test_an_average_resumes_evaluates_and_exports_under_any_layout(first, second, tmp_path):
    averaged = check_resumed(tied_gpt2, first, second, tmp_path)
    exported = load_file(tmp_path / "pretrained/model.safetensors")
    assert_same([exported], {name: averaged[name] for name in averaged.keys() - {"lm_head.weight"}}, 1e-9)


@pytest.mark.long
def test_an_average_of_adapters_is_saved_as_an_adapter(tmp_path):
    averaged = check_resumed(with_lora, (2, "data"), (2, "sharded"), tmp_path)
    adapters = {name.replace(".default", ""): value for name, value in averaged.items() if "lora_" in name}
    assert_same([load_file(tmp_path / "pretrained/adapter_model.safetensors")], adapters, 1e-9)


def test_bf16_weights_are_averaged_in_float32_and_frozen_ones_not_at_all():
    net = torch.nn.Linear(1, 1, dtype=torch.bfloat16)
    net.bias.requires_grad_(False)
    average = dtf.MovingAverage(net, 0.999)
    for value in [1.0] + [2.0] * 693:
        net.weight.data.fill_(value)
        average.update()
    with average.applied():
        assert net.weight.item() == 1.5
    assert net.weight.item() == 2
    assert not any("bias" in name for name in average.state_dict())


def test_mistakes_are_refused():
    def job():
        model = dtf.DistributedModel(mlp())
        model[0].requires_grad_(False)
        optimizer, average = torch.optim.SGD(model.parameters()), dtf.MovingAverage(model)
        checkpointer = dtf.Checkpointer(model, optimizer, state={"average": average})
        average.update()
        for action in (optimizer.step, average.update, lambda: checkpointer.save(1)):
            with pytest.raises(dtf.DtfError, match="came inside"), average.applied():
                action()
        with pytest.raises(dtf.DtfError, match="cannot be called"):
            average(torch.ones(6))
        model.requires_grad_(True)
        with pytest.raises(dtf.DtfError, match="weight was frozen"):
            average.update()

    alone(job)
