"""PEFT's adapters: saved, loaded and merged under each layout, against plain PEFT."""

import json
import math
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import dtf
from tests.lab import layouts, marks
from tests.lab.ranks import on_ranks

pytestmark = pytest.mark.slow

TOKENS = torch.arange(1, 25).view(2, 12)
EVERY_LAYOUT = [
    "sharded",
    "tensor",
    *marks.long("data", "tensor pipeline", "pipeline", "context", "sharded tensor", "sharded pipeline", "data sharded"),
]


def under(kinds, job):
    sizes = dict.fromkeys(kinds.split(), 2)
    return on_ranks(math.prod(sizes.values()), job, sizes)


def config_of(method):
    import peft

    linear, task = {"target_modules": ["q_proj", "o_proj", "down_proj"]}, {"task_type": "CAUSAL_LM"}
    return {
        "lora": lambda: peft.LoraConfig(r=4, **linear, **task),
        "head": lambda: peft.LoraConfig(r=4, **linear, modules_to_save=["lm_head", "norm"]),
        "dora": lambda: peft.LoraConfig(r=4, **linear, use_dora=True),
        "embedding": lambda: peft.LoraConfig(r=4, target_modules=["embed_tokens", "v_proj"]),
        "tokens": lambda: peft.LoraConfig(r=4, **linear, trainable_token_indices=[1, 5]),
        "conv1d": lambda: peft.LoraConfig(r=4, target_modules=["c_attn", "c_proj"], fan_in_fan_out=True, bias="all"),
        "tied head": lambda: peft.LoraConfig(target_modules=["c_fc"], fan_in_fan_out=True, modules_to_save=["lm_head"]),
        "ia3": lambda: peft.IA3Config(**linear, feedforward_modules=["down_proj"]),
        "loha": lambda: peft.LoHaConfig(r=2, **linear),
        "vera": lambda: peft.VeraConfig(r=4, **linear),
        "prompt": lambda: peft.PromptTuningConfig(num_virtual_tokens=3, **task),
        "p-tuning": lambda: peft.PromptEncoderConfig(num_virtual_tokens=3, encoder_hidden_size=8, **task),
    }[method]()


def base(method="lora"):
    return layouts.build("gpt2" if method in ("conv1d", "tied head") else "llama").double()


def disturbed(model, seed=5):
    """As after training."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn(parameter.shape, generator=generator, dtype=torch.float64) / 10
    return model


def untrained(method):
    import peft

    return peft.get_peft_model(base(method), config_of(method)).double()


def trained(method):
    return disturbed(untrained(method))


def assert_close(ours, theirs, tolerance=1e-12):
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=0, atol=tolerance)


def assert_same_logits(ours, theirs, tolerance=1e-6):
    with torch.no_grad():
        found, expected = (model.eval()(input_ids=TOKENS).logits for model in (ours, theirs))
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


def check_merging(sizes, method):
    import transformers

    model, plain = dtf.DistributedModel(trained(method), sizes), trained(method)
    for action in ("merge_adapter", "unmerge_adapter"):
        getattr(model, action)(), getattr(plain, action)()
        assert_close(model.state_dict(), plain.state_dict())
    merged, expected = model.module.merge_and_unload(safe_merge=True), plain.merge_and_unload(safe_merge=True)
    dtf.save(merged, f"{method}.safetensors")
    dtf.save(merged, f"merged {method}")
    assert_close(safetensors.torch.load_file(f"{method}.safetensors"), expected.state_dict())
    assert_close(model.state_dict(), plain.state_dict())
    reopened = transformers.AutoModelForCausalLM.from_pretrained(f"merged {method}")
    assert reopened.config.tie_word_embeddings == expected.config.tie_word_embeddings
    assert_same_logits(reopened, expected, 1e-12)


def check_round_trip(sizes, method):
    import peft

    plain, ours, theirs = trained(method), Path(f"{method}-1.5"), Path(f"theirs {method} {dtf.init().rank}")
    dtf.save(dtf.DistributedModel(trained(method), sizes), ours)
    plain.save_pretrained(theirs)
    assert {path.name for path in ours.iterdir()} == {"adapter_config.json", "adapter_model.safetensors"}
    assert_close(*(safetensors.torch.load_file(folder / "adapter_model.safetensors") for folder in (ours, theirs)))
    configs = [json.loads((folder / "adapter_config.json").read_text()) for folder in (ours, theirs)]
    assert configs[0] == configs[1]
    assert_same_logits(peft.PeftModel.from_pretrained(base(method), ours).double(), plain, 1e-5)

    model, expected = dtf.DistributedModel(untrained(method), sizes), untrained(method)
    dtf.load(model, f"theirs {method} 0")
    peft.set_peft_model_state_dict(expected, safetensors.torch.load_file(theirs / "adapter_model.safetensors"))
    assert_close(model.state_dict(), expected.state_dict(), 0)


@pytest.mark.parametrize("kinds", EVERY_LAYOUT)
def test_an_adapter_is_saved_loaded_and_merged_as_by_peft(kinds):
    def job(sizes):
        for method in ("lora", "head"):
            check_round_trip(sizes, method)
            check_merging(sizes, method)

    under(kinds, job)


@pytest.mark.long
@pytest.mark.parametrize("kinds", ["sharded", "data", "tensor", "pipeline"])
def test_other_methods(kinds):
    def job(sizes):
        unsplittable = [] if "tensor" in sizes else ["loha", "vera"]
        for method in ("dora", "embedding", "tokens", "conv1d", "tied head", "ia3", *unsplittable):
            check_round_trip(sizes, method)
            check_merging(sizes, method)
        for method in ("prompt", "p-tuning"):
            check_round_trip(sizes, method)

    under(kinds, job)


@pytest.mark.long
@pytest.mark.parametrize("kinds", ["sharded", *marks.long("tensor", "pipeline", "sharded tensor")])
def test_merging_after_training(kinds):
    def make(name):
        from tests.parallel.test_sharded import with_lora

        return with_lora(name)

    def job(sizes):
        made, plain = [], make("llama-64")
        plain.load_state_dict(layouts.plainly("llama-64", make=make)["state"])
        layouts.train("llama-64", sizes, make=lambda name: made.append(make(name)) or made[0])
        dtf.save(made[0].merge_and_unload(), "merged.safetensors")
        assert_close(safetensors.torch.load_file("merged.safetensors"), plain.merge_and_unload().state_dict(), 1e-9)

    under(kinds, job)


@pytest.mark.long
def test_several_adapters_thawed_layers_and_adapters_without_a_peft_model():
    import peft

    def with_two(seed):
        model = untrained("head")
        model.add_adapter("other", config_of("lora"))
        for name in ("other", "default"):
            model.set_adapter(name)
            disturbed(model.double(), seed + len(name))
        return model

    def thawed():
        model = untrained("lora")
        model.get_base_model().model.layers[3].mlp.up_proj.requires_grad_(True)
        return model

    def injected():
        model = base()
        model.add_adapter(config_of("lora"))
        return model.double()

    def job(sizes):
        dtf.save(dtf.DistributedModel(with_two(1), sizes), "two")
        other = with_two(1)
        other.set_adapter("other")
        assert_same_logits(peft.PeftModel.from_pretrained(base(), "two"), with_two(1))
        assert_same_logits(peft.PeftModel.from_pretrained(base(), "two/other"), other)
        model = dtf.DistributedModel(with_two(2), sizes)
        dtf.load(model, "two")
        assert_close(model.state_dict(), with_two(1).state_dict(), 0)

        for make in (thawed, injected):
            dtf.save(dtf.DistributedModel(disturbed(make()), sizes), make.__name__)
            assert_same_logits(peft.PeftModel.from_pretrained(base(), make.__name__), disturbed(make()))
            dtf.load(plain := make(), f"{make.__name__}/adapter_model.safetensors")
            assert_close(plain.state_dict(), disturbed(make()).state_dict(), 0)

        model = dtf.DistributedModel(trained("lora"), sizes)
        for part in (model.module.base_model, model.module.base_model.model):
            dtf.save(part, "inner")
            assert_same_logits(peft.PeftModel.from_pretrained(base(), "inner"), trained("lora"))

    under("pipeline", job)


@pytest.mark.long
def test_a_base_and_then_an_adapter_load_into_a_model_from_the_meta_device():
    import peft

    base().save_pretrained("base")
    trained("lora").save_pretrained("adapter")
    expected = trained("lora").state_dict()

    def job(sizes):
        with torch.device("meta"):
            module = untrained("lora")
        model = dtf.DistributedModel(module, sizes)
        dtf.load(model, "base")
        dtf.load(model, "adapter")
        assert_close(model.state_dict(), expected, 1e-7)  # Those two were drawn in float32.

        for name, trainable_only in (("all.safetensors", False), ("trained.safetensors", True)):
            dtf.save(model, name, trainable_only)
            dtf.load(plain := peft.get_peft_model(layouts.build("llama"), config_of("lora")), name)
            assert_close(*(peft.get_peft_model_state_dict(plain, state) for state in (None, expected)), 1e-7)
        assert safetensors.torch.load_file("all.safetensors").keys() == expected.keys()

    under("sharded", job)


@pytest.mark.long
def test_what_would_give_another_model_is_refused():
    import peft

    def refuses(message, action, *args):
        with pytest.raises(dtf.DtfError, match=message):
            action(*args)

    def lora(**changes):
        settings = {"r": 4, "target_modules": ["q_proj", "o_proj", "down_proj"], **changes}
        return peft.get_peft_model(base().float(), peft.LoraConfig(**settings))

    base().save_pretrained("both")
    trained("lora").save_pretrained("both")

    def job(sizes):
        model = dtf.DistributedModel(trained("lora"), sizes)
        dtf.save(model, "adapter")
        dtf.save(base(), "base")
        for message, changes in [
            ("lora_alpha=8, but the model's adapter has 16", {"lora_alpha": 16}),
            ("init_lora_weights", {"init_lora_weights": "olora"}),
            ("size mismatch", {"r": 5}),
            ("down_proj.lora_A.weight is not in the model", {"target_modules": ["q_proj", "o_proj"]}),
            ("k_proj.lora_A.weight is missing", {"target_modules": "all-linear"}),
            ("lm_head.weight is missing", {"modules_to_save": ["lm_head"]}),
        ]:
            other = lora(**changes)
            refuses(message, dtf.load, other, "adapter")
            assert_close(other.state_dict(), lora(**changes).state_dict(), 0)
        refuses("this model has none", dtf.load, base(), "adapter")
        refuses("Load the base model first", dtf.load, untrained("dora"), "base")
        refuses("holds an adapter", dtf.save, base(), "adapter")
        refuses("holds a whole model", dtf.save, model, "base")
        refuses("holds both a whole model and an adapter", dtf.load, model, "both")
        dtf.load(model, "both/adapter_model.safetensors")
        refuses("has PEFT's layers", dtf.save, model.get_base_model().model, "body")
        for part in (model, model.module, model.merge_and_unload()):
            refuses("only this rank's part", part.save_pretrained, "part")
        refuses("has been unloaded", dtf.save, model, "empty")

    under("sharded", job)


def test_an_adapter_keeps_the_running_statistics_of_its_base():
    import peft

    def net():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).double()

    def job(sizes):
        model, rows = peft.get_peft_model(net(), peft.LoraConfig(target_modules=["0"])), torch.randn(8, 3)
        model(rows)
        dtf.save(model, "adapter")
        torch.testing.assert_close(peft.PeftModel.from_pretrained(net(), "adapter").eval()(rows), model.eval()(rows))

    under("data", job)
