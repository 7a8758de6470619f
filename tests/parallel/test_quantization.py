"""A pretrained base under LoRA, loaded into a model from the meta device: as it is, and in 4 bits."""

from pathlib import Path

import pytest
import torch
from torch import nn

import dtf
from tests.lab.language import documents, language_model, plain_loss
from tests.lab.ranks import alone, on_ranks, run_ranks

PROMPT, STEPS, LR = [[1, 2, 3]], 4, 0.1


def rounded(weight):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    return dequantize_4bit(*quantize_4bit(weight.float().flatten(), quant_type="nf4")).view_as(weight).double()


def base(family, quantize):
    """In plain torch. With `quantize`, the blocks' matrices have the values that 4 bits give them."""
    net = language_model(family, **({"intermediate_size": 22} if family == "llama" else {}))  # No multiple of 64.
    for name, weight in net.named_parameters():
        if quantize and weight.dim() == 2 and (".layers." in name or ".h." in name):
            weight.data = rounded(weight.data)
    return net


def with_lora(net):
    import peft

    return peft.get_peft_model(net, peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM"))


def loaded(source, parallelism, **options):
    import transformers

    dtf.init()
    config = transformers.AutoConfig.from_pretrained(source)
    with torch.device("meta"):
        net = with_lora(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float64))
    model = dtf.DistributedModel(net, parallelism, **options)
    dtf.load(model, source)
    return model


def plain_training(family, quantize):
    """Leaves the base and the first adapter on disk. Returns the trained model's logits and its answer."""
    base(family, None).save_pretrained("base")
    net = with_lora(base(family, quantize))
    net.save_pretrained("first")
    optimizer = torch.optim.SGD(net.parameters(), lr=LR)
    for _ in range(STEPS):
        plain_loss(net, documents(12)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return net(torch.tensor(PROMPT)).logits.detach(), net.generate(torch.tensor(PROMPT), max_new_tokens=4).tolist()


def train(parallelism, quantize, steps, compile=False):
    torch.compiler.set_stance("default", force_backend="aot_eager")
    model = loaded("base", parallelism, quantize=quantize, compile=compile)
    dtf.load(model, "first")
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=LR)
    rows, taken = dtf.pack(documents(12), 16), 0
    for step in dtf.Run(rows, model, optimizer, steps=steps, batch_size=len(rows), directory="run"):
        step.forward_backward(dtf.CausalLMLoss())
        optimizer.step()
        optimizer.zero_grad()
        taken += 1
    dtf.save(model, "tuned")
    return taken, model.generate(torch.tensor(PROMPT), max_new_tokens=4).tolist()


def logits_from_peft(family, quantize):
    import peft

    return peft.PeftModel.from_pretrained(base(family, quantize), "tuned")(torch.tensor(PROMPT)).logits.detach()


RECOMPUTING = dtf.Sharded(activation_checkpointing=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "quantize", "first", "second"),
    [
        ("llama", "nf4", (2, "sharded"), (1, "data")),
        pytest.param("gpt2", "nf4", (2, "data"), (3, RECOMPUTING), marks=pytest.mark.long),
        pytest.param("qwen2", None, (2, "data"), (2, "sharded"), marks=pytest.mark.long),
    ],
)
def test_training_and_a_resume_on_other_ranks_give_the_adapter_of_plain_torch(family, quantize, first, second):
    logits, answer = alone(plain_training, family, quantize)
    on_ranks(first[0], train, first[1], quantize, STEPS // 2)
    assert on_ranks(second[0], train, second[1], quantize, STEPS) == [(STEPS // 2, answer)] * second[0]
    # Llama's and Qwen's norms compute in float32.
    torch.testing.assert_close(
        alone(logits_from_peft, family, quantize), logits, rtol=0, atol=1e-9 if family == "gpt2" else 1e-5
    )


def frozen_blocks():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(24, 10), nn.Tanh(), nn.Linear(10, 24)) for _ in range(2)]
    return nn.Sequential(*blocks).requires_grad_(False).append(nn.Linear(24, 1))


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.slow
def test_real_weights_are_quantised_and_the_backward_pass_keeps_them_packed(compiles):
    def job():
        dtf.init()
        net, plain, saved = frozen_blocks(), frozen_blocks(), []
        for weight in plain[:2].parameters():
            weight.data = rounded(weight.data) if weight.dim() == 2 else weight.data
        model = dtf.DistributedModel(torch.compile(net, backend="aot_eager") if compiles else net, quantize="nf4")
        x = torch.randn(3, 24, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(lambda kept: saved.append(kept) or kept, lambda kept: kept):
            output = model(x)
        assert not any(kept.numel() >= 240 for kept in saved)
        torch.testing.assert_close(output, plain(x))
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (output, plain(x))))

        dtf.save(model, "packed.safetensors")
        again = dtf.DistributedModel(frozen_blocks(), quantize="nf4")
        again.module[0][0].weight.zero_()
        dtf.load(again, "packed.safetensors")
        torch.testing.assert_close(again(x), output)

    alone(job)


class TwoStacks(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = frozen_blocks()
        self.encoder = nn.Sequential(nn.Sequential(nn.Linear(6, 24)).requires_grad_(False))

    def forward(self, x):
        return self.decoder(self.encoder(x))


@pytest.mark.slow
def test_a_second_stack_is_quantised_too():
    def job():
        dtf.init()
        model, plain, x = dtf.DistributedModel(TwoStacks(), "sharded", quantize="nf4"), TwoStacks(), torch.ones(3, 6)
        for weight in plain.parameters():
            weight.data = rounded(weight.data) if weight.dim() == 2 and not weight.requires_grad else weight.data
        assert model.encoder[0][0].weight.dtype == torch.uint8
        torch.testing.assert_close(model(x), plain(x))

    on_ranks(2, job)


@pytest.mark.slow
def test_what_4_bits_cannot_do_is_refused():
    def job():
        dtf.init()
        for net, parallelism, kind, message in [
            (frozen_blocks(), "data", "int4", "quantize must be"),
            (language_model("llama"), "data", "nf4", "no frozen linear layer"),
            (with_lora(language_model("llama")), "tensor", "nf4", 'only under "data" and "sharded"'),
        ]:
            with pytest.raises(dtf.DtfError, match=message):
                dtf.DistributedModel(net, parallelism, quantize=kind)
        with pytest.raises(dtf.DtfError, match="cannot be merged"):
            dtf.DistributedModel(with_lora(language_model("llama")), "sharded", quantize="nf4").merge_and_unload()
        model = dtf.DistributedModel(language_model("llama").requires_grad_(False), quantize="nf4")
        with pytest.raises(dtf.DtfError, match="from_pretrained cannot open"):
            dtf.save(model, "whole/")
        dtf.save(language_model("llama", intermediate_size=23), "other/")
        with pytest.raises(dtf.DtfError, match=r"has shape \[.*23.*\], not \[.*24"):
            dtf.load(model, "other/")

    on_ranks(2, job)


def test_a_hub_name_is_read_from_the_cache_of_rank_0():
    repository, commit = Path("cache/models--lab--tiny").absolute(), "0" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(commit)

    def job():
        import huggingface_hub

        huggingface_hub.constants.HF_HUB_OFFLINE = True
        if dtf.init().rank == 0:
            huggingface_hub.constants.HF_HUB_CACHE = str(repository.parent)
            language_model("llama").save_pretrained(repository / "snapshots" / commit, max_shard_size="8KB")
        model = dtf.DistributedModel(language_model("llama", initializer_range=0.1), "sharded")
        dtf.load(model, "lab/tiny")
        torch.testing.assert_close(model.state_dict(), dict(language_model("llama").state_dict()), rtol=0, atol=0)
        dtf.load(model, "lab/absent")

    for end in run_ranks(2, job):
        assert "Cannot read lab/absent: there is no such file or folder" in end.error, end.stderr
