import copy
import json

import pytest
import torch
from torch import nn

import dtf
from dtf.cluster.device_specs import DEVICES
from dtf.errors import UsageError
from dtf.examples.transformer import GPT, Config
from dtf.parallel.planner.choice import rank_layouts, spelled
from dtf.parallel.planner.costs import Use
from dtf.parallel.planner.estimate import Cluster
from dtf.parallel.planner.profile import profile
from dtf.parallel.planner.workload import token_example
from tests.lab import commands, layouts
from tests.lab.marks import long
from tests.lab.models import assert_same, mlp
from tests.lab.ranks import on_ranks, run_ranks

SMALL = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}
TOKENS, TWO_GPUS = torch.zeros(2, 32, dtype=torch.long), Cluster(DEVICES["h100"], 2, 2, 12.5)


def large(width, layers=32, context=4096):
    with torch.device("meta"):
        return GPT(Config(layers, 32, width, context))


def best(model, machines=1, network_gb_s=12.5, length=4096, batch_size=256):
    options = dtf.Auto(example=torch.zeros(1, length, dtype=torch.long), batch_size=batch_size)
    return rank_layouts(model, options, torch.bfloat16, Cluster(DEVICES["h100"], 8 * machines, 8, network_gb_s)).best


def hf(name, **changes):
    import transformers

    kind = getattr(transformers, name)
    with torch.device("meta"):
        return kind(kind.config_class(**SMALL | changes)).float()


def blocks_of(model, example, dtype=None, on_gpu=False):
    return [cost for cost in profile(model, example, dtype, on_gpu=on_gpu) if cost.name]


def ranked(model, cluster=TWO_GPUS, **options):
    found = rank_layouts(model, dtf.Auto(**options), torch.bfloat16, cluster).estimates
    return {spelled(estimate.layout): estimate for estimate in found}


def test_the_profile_counts_what_autograd_keeps_and_what_the_layers_compute():
    model, tokens = layouts.build("gpt", 1), torch.zeros(2, 16, dtype=torch.long)
    (block,) = blocks_of(model, tokens)
    weights, kept = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}, {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        output = model.blocks[0](torch.zeros(2, 16, 16, requires_grad=True))
    assert output.requires_grad and block.saved.sum() == sum(size for key, size in kept.items() if key not in weights)
    assert block.flops == 32 * (2 * 12 * 16**2 + 2 * 16 * 16) and block.backward_flops == 2 * block.flops


def test_a_block_exchanges_what_megatron_does():
    (block,) = blocks_of(hf("LlamaForCausalLM"), TOKENS, torch.bfloat16, on_gpu=True)
    assert (block.exchanges, block.exchanged) == (4, 4 * TOKENS.numel() * 64 * 2)


def test_only_packed_rows_need_a_mask_and_not_under_context():
    model, packed = hf("LlamaForCausalLM"), {"input_ids": TOKENS, "position_ids": (torch.arange(32) % 16).expand(2, -1)}
    assert [blocks_of(model, given)[0].saved[Use.WHOLE] for given in (TOKENS, packed)] == [0, 2 * 32 * 32 * 4]
    alone, together = (ranked(model, example=given, kinds=["data", "context"]) for given in (TOKENS, packed))
    assert alone['"data"'].peak_in_passes < together['"data"'].peak_in_passes
    assert alone['"context"'].peak_in_passes == together['"context"'].peak_in_passes


def test_a_models_own_checkpointing_is_counted():
    model = hf("LlamaForCausalLM")
    (plain,) = blocks_of(model, TOKENS, torch.bfloat16, on_gpu=True)
    model.gradient_checkpointing_enable()
    (again,) = blocks_of(model, TOKENS, torch.bfloat16, on_gpu=True)
    assert again.saved.sum() == again.hidden < plain.saved.sum() < again.backward.sum(1).max()
    assert again.backward_flops > plain.backward_flops and again.attention == plain.attention


@pytest.mark.parametrize("name", ["MixtralForCausalLM", "Qwen3MoeForCausalLM"])
@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_a_token_costs_only_the_experts_that_it_is_routed_to(name, implementation):
    sizes = {"num_local_experts": 8, "moe_intermediate_size": 128, "experts_implementation": implementation}
    one, three = (blocks_of(hf(name, num_experts_per_tok=k, **sizes), TOKENS)[0] for k in (1, 3))
    assert three.flops - one.flops == 2 * TOKENS.numel() * 2 * 3 * 64 * 128
    assert one.gradients == three.gradients > 8 * 3 * 64 * 128 * 4


def test_expert_parallelism_divides_the_experts_and_the_samples():
    model = hf("MixtralForCausalLM")
    of_experts = sum(parameter.nbytes for name, parameter in model.named_parameters() if "experts" in name)
    found = ranked(model, Cluster(DEVICES["h100"], 4, 4, 12.5), example=TOKENS, kinds=["data", "sharded", "expert"])
    assert found['"data"'].state - found['"expert"'].state == 4 * of_experts * 3 / 4
    assert found['{"sharded": 2, "expert": 2}'].state == found['"sharded"'].state
    (whole,) = blocks_of(model, TOKENS, torch.bfloat16)
    (divided,) = (
        cost for cost in profile(model, TOKENS, torch.bfloat16, on_gpu=False, divides_experts=True) if cost.name
    )
    assert divided.flops == whole.flops and divided.routed == [TOKENS.numel() * 2 * 64 * 2]
    in_fp16 = rank_layouts(model, dtf.Auto(example=TOKENS, kinds=["data", "expert"]), torch.float16, TWO_GPUS)
    assert all(estimate.layout.sizes["expert"] == 1 for estimate in in_fp16.estimates)


class Routed(nn.Module):
    def __init__(self, choose):
        super().__init__()
        self.router, self.choose = nn.Linear(8, 4), choose
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, x):
        chosen, output = self.choose(self.router(x)), torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            if (chosen == number).any():
                output[chosen == number] = expert(x[chosen == number])
        return output


@pytest.mark.parametrize("choose", [lambda x: x.argmax(-1), lambda x: x.max(1)[1], lambda x: x.topk(1)[1][:, 0]])
def test_a_users_own_router_is_balanced(choose):
    assert [cost.flops for cost in blocks_of(Routed(choose), torch.zeros(12, 8))] == [3 * 2 * 8 * 8] * 4


@pytest.mark.parametrize(
    "choose", [lambda x: (x[:, 0] > 0).long(), lambda x: torch.zeros(12, dtype=torch.long).add_(x[:, 0] > 0)]
)
def test_other_values_are_not_guessed(choose):
    with pytest.raises(UsageError, match="could not run the model on shapes alone"):
        blocks_of(Routed(choose), torch.zeros(12, 8))


def test_an_auxiliary_loss_rules_out_the_layouts_that_would_refuse_it():
    def kinds(**options):
        found = ranked(hf("MixtralForCausalLM", num_hidden_layers=2, **options), example=TOKENS).values()
        return {kind for estimate in found for kind, size in estimate.layout.sizes.items() if size > 1}

    assert kinds() - kinds(output_router_logits=True) == {"context"}


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("T5ForConditionalGeneration", {"num_hidden_layers": 2, "num_decoder_layers": 2}),
        ("BartForConditionalGeneration", {"num_hidden_layers": 2, "decoder_layers": 2, "decoder_layerdrop": 0.99}),
    ],
)
def test_both_stacks_of_an_encoder_decoder_are_counted(name, sizes):
    model = hf(name, **sizes)
    short, long = (blocks_of(model, token_example(model, 2, 32, target)) for target in (8, 16))
    assert [after.saved.sum() > before.saved.sum() for before, after in zip(short, long, strict=True)] == [0, 0, 1, 1]
    assert all(found.peak_in_passes > found.state for found in ranked(model).values())
    with pytest.raises(UsageError, match="needs a causal language model"):
        ranked(model, chunked_loss=True)


@pytest.mark.slow
def test_lora_has_no_state_and_no_gradients_for_the_frozen_weights():
    import peft

    full = hf("LlamaForCausalLM", num_hidden_layers=2)
    lora = peft.get_peft_model(copy.deepcopy(full), peft.LoraConfig(r=2, target_modules="all-linear"))
    trained = sum(parameter.nbytes for parameter in lora.parameters() if parameter.requires_grad)
    found = ranked(lora, example=TOKENS, chunked_loss=True)
    assert found['"data"'].state == sum(parameter.nbytes for parameter in full.parameters()) + 4 * trained
    assert found['"tensor"'].state < 0.6 * found['"data"'].state
    assert blocks_of(lora, TOKENS)[1].backward_flops < 0.7 * blocks_of(full, TOKENS)[1].backward_flops


def test_context_divides_the_logits_only_under_the_chunked_loss():
    model, tokens = hf("LlamaForCausalLM", vocab_size=4096), torch.zeros(1, 1 << 16, dtype=torch.long)
    whole, chunked = (ranked(model, example=tokens, chunked_loss=flag)['"context"'] for flag in (False, True))
    assert chunked.peak < tokens.numel() * 4096 * 4 < whole.peak


def test_a_sharded_stage_is_gathered_once_a_step():
    def waiting_s(layout, batch_size):
        options = {"example": TOKENS[:1, :2], "batch_size": batch_size, "kinds": ["sharded", "pipeline"]}
        return ranked(model, Cluster(DEVICES["h100"], 4, 1, 0.001), **options)[layout].waiting_s

    model = hf("LlamaForCausalLM", num_hidden_layers=2)
    assert waiting_s('"sharded"', 16) == pytest.approx(2 * waiting_s('"sharded"', 8))
    assert waiting_s('{"sharded": 2, "pipeline": 2}', 16) < 1.05 * waiting_s('{"sharded": 2, "pipeline": 2}', 8)


@pytest.mark.long
def test_choices_follow_the_model_the_links_and_the_sequences():
    assert spelled(best(large(1024, 8)).layout) == '"data"'
    assert best(large(4096)).layout.is_split and best(large(4096)).state < 0.6 * 16 * 6.4e9
    assert best(large(4096), machines=2, network_gb_s=0.15).layout.sizes["pipeline"] > 1
    long = best(large(2048, context=1 << 18), length=1 << 18, batch_size=1).layout
    assert long.sizes["context"] * long.sizes["tensor"] == 8
    assert best(large(16384)) is None


@pytest.mark.slow
def test_auto_says_why_and_trains_the_same_model():
    example = {"tokens": torch.zeros(2, 16, dtype=torch.long)}
    ends = run_ranks(2, layouts.train, "gpt", dtf.Auto(example=example, batch_size=7, memory_gib=0.00055))
    assert "is the fastest that fits" in ends[0].stderr and "The layout is" in ends[0].stderr
    assert_same([dict(end.value["state"]) for end in ends], dict(layouts.reference("gpt")["state"]), 1e-9)
    assert "No layout fits" in run_ranks(2, layouts.train, "gpt", dtf.Auto(memory_gib=1e-6))[1].error


@pytest.mark.slow
def test_auto_keeps_to_what_a_lender_allows():
    options = dtf.Auto(example={"tokens": torch.zeros(2, 16, dtype=torch.long)}, batch_size=7)
    ends = run_ranks(2, layouts.train, "gpt", options, env={"DTF_LENT_BYTES": str(int(0.00055 * 2**30))})
    assert ends[0].code == 0 and "of 0.000495 GiB" in ends[0].stderr and "would be faster" in ends[0].stderr


def test_auto_with_nothing_to_go_by_leaves_a_small_model_whole():
    def job():
        return [dtf.DistributedModel(module, "auto").parallelism["data"] for module in (mlp(), layouts.build("gpt2"))]

    assert on_ranks(2, job)[0] == [2, 2]


@pytest.mark.long
def test_the_command_plans_a_model_that_this_machine_could_not_hold():
    commands.script(
        """
        from dtf.examples.transformer import GPT, Config

        def build():
            print("building")
            return GPT(Config(layers=16, heads=64, width=16384, context=2048))
        """
    )
    found = json.loads(commands.dtf("plan", "script.py:build", "-N", 2, "--batch-size", 64, "--json").stdout)
    first = found["layouts"][0]
    assert found["parameters"] > 5e10 and first["fits"] and first["parallelism"] in found["reason"]
    assert first["state_bytes"] >= found["parameters"]
    done = commands.dtf("plan", "script.py:build", "-G", 2)
    assert done.returncode == 1 and "No layout fits" in done.stdout and "PEAK" in done.stdout


@pytest.mark.long
def test_the_command_plans_lora_and_an_encoder_decoder():
    import transformers

    transformers.LlamaConfig(num_hidden_layers=4).save_pretrained("llama")
    flags = ["--lora-rank", 8, "--chunked-loss", "--packed", "--json"]
    found = json.loads(commands.dtf("plan", "llama", "-G", 1, *flags).stdout)
    assert found["trained_parameters"] == 4 * 8 * (4 * 2 * 4096 + 3 * (4096 + 11_008))
    assert found["layouts"][0]["state_bytes"] == 2 * found["parameters"] + 14 * found["trained_parameters"]
    transformers.T5Config().save_pretrained("t5")
    assert "is the fastest that fits" in commands.dtf("plan", "t5", "--target-length", 128).stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("absent.py:build", "Cannot build"),
        *long(("torch.nn:Identity", "Say what a sample is")),
        ("x --input-shape 3x", "sizes"),
    ],
)
def test_the_commands_errors(words, message):
    done = commands.dtf("plan", *words.split())
    assert done.returncode == 2 and message in done.stderr
