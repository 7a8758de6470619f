"""Folders of the families whose names or tensors Transformers converts, against its own saving and loading."""

from pathlib import Path

import pytest
import safetensors.torch
import torch

import dtf
from dtf.checkpoint.weights import folders
from tests.checkpoint.test_across_layouts import under
from tests.lab import layouts, marks
from tests.lab.ranks import alone

TEXT = {"num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "vocab_size": 40}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 4, "pad_token_id": 0}
VISION = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 4}
#: More than ten experts, which their names' alphabetical order would shuffle.
FAMILIES = {
    "mixtral": ("AutoModelForCausalLM", {**DECODER, "num_local_experts": 12}),
    "qwen3_moe": ("AutoModelForCausalLM", {**DECODER, "num_experts": 12, "moe_intermediate_size": 8}),
    "gpt_neox": ("AutoModelForCausalLM", TEXT),
    "bert": ("AutoModelForMaskedLM", TEXT),
    "vit": ("AutoModelForImageClassification", VISION),
    "llava": ("AutoModelForImageTextToText", {"text_config": DECODER, "vision_config": VISION}),
    "gemma3": ("AutoModelForImageTextToText", {"text_config": DECODER, "vision_config": VISION}),
}


def build(family, seed=1):
    import transformers

    torch.manual_seed(seed)
    kind, sizes = FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, **sizes)
    return getattr(transformers, kind).from_config(config, dtype=torch.float32).eval()


def logits(model):
    torch.manual_seed(0)
    is_image = model.main_input_name == "pixel_values"
    return model(torch.randn(2, 3, 8, 8, dtype=torch.float32) if is_image else torch.randint(1, 30, (2, 6))).logits


def tensors_in(folder):
    files = Path(folder).glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in safetensors.torch.load_file(file).items()}


def assert_equal(ours, theirs):
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=0, atol=0)


def check_both_ways(family, sizes):
    import transformers

    original, folder = build(family), f"{family}-3.2-1b"
    if dtf.init().rank == 0:
        original.save_pretrained(f"theirs {family}", max_shard_size=5_000)
    model = dtf.DistributedModel(build(family, seed=2), sizes)
    dtf.load(model, f"theirs {family}")
    assert_equal(model.state_dict(), original.state_dict())

    folders._FILE_BYTES = 5_000
    dtf.save(model, folder)
    assert_equal(tensors_in(folder), tensors_in(f"theirs {family}"))
    reopened = getattr(transformers, FAMILIES[family][0]).from_pretrained(folder)
    assert_equal(reopened.state_dict(), original.state_dict())
    torch.testing.assert_close(logits(reopened), logits(original))
    dtf.save(reopened, f"again {family}")
    assert_equal(tensors_in(f"again {family}"), tensors_in(folder))

    dtf.save(model, f"{family}.safetensors")
    assert_equal(safetensors.torch.load_file(f"{family}.safetensors"), original.state_dict())
    dtf.save(torch.nn.ModuleDict(original.named_children()), f"own names {family}/")
    for source in (folder, f"{family}.safetensors", f"own names {family}"):
        dtf.load(plain := build(family, seed=3), source)
        assert_equal(plain.state_dict(), original.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("kinds", ["sharded", *marks.long("data")])
def test_each_family_both_ways(kinds):
    under(kinds, lambda sizes: [check_both_ways(family, sizes) for family in FAMILIES])


@pytest.mark.long
@pytest.mark.parametrize("kinds", ["pipeline", "context", "sharded pipeline"])
def test_fused_experts_under_other_layouts(kinds):
    under(kinds, lambda sizes: check_both_ways("mixtral", sizes))


@pytest.mark.long
def test_renamings_that_depend_on_other_names():
    def job():
        import transformers

        text = {**DECODER, "num_key_value_heads": 4, "n_routed_experts": 2, "moe_intermediate_size": 8}
        config = transformers.AutoConfig.for_model("kimi_k25", text_config=text, vision_config=VISION)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        model.save_pretrained("theirs")
        dtf.save(model, "ours")
        assert_equal(tensors_in("ours"), tensors_in("theirs"))
        dtf.load(other := transformers.AutoModelForImageTextToText.from_config(config), "theirs")
        assert_equal(other.state_dict(), model.state_dict())

    alone(job)


@pytest.mark.slow
def test_a_missing_expert_is_an_error():
    def job():
        build("mixtral").save_pretrained("theirs")
        state = tensors_in("theirs")
        del state["model.layers.1.block_sparse_moe.experts.11.w1.weight"]
        safetensors.torch.save_file(state, "theirs/model.safetensors")
        with pytest.raises(dtf.DtfError, match=r"cannot convert model\.layers\.1"):
            dtf.load(build("mixtral"), "theirs")

    alone(job)


def test_which_paths_are_folders():
    def job():
        for name in ("llama-3.2-1b", "plain", "model.safetensors", "model.pt", "slash.pt/"):
            dtf.save(layouts.build("llama", 1), f"out/{name}")
        dtf.save(torch.nn.Linear(2, 2), "out/linear-1.5")

    alone(job)
    assert {path.name for path in Path("out").iterdir() if path.is_dir()} == {"llama-3.2-1b", "plain", "slash.pt"}


def test_only_a_whole_model_gets_a_config():
    def job():
        model = layouts.build("llama", 1)
        outer = torch.nn.Sequential(model)
        outer.config = model.config
        dtf.save(outer, "outer/")
        dtf.save(model, "part")
        model.model.requires_grad_(False)
        dtf.save(model, "part", trainable_only=True)

    alone(job)
    assert tensors_in("part").keys() == {"lm_head.weight"}
    assert not list(Path().glob("*/config.json"))
