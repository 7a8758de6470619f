import json

import pytest
import torch

import dtf
from dtf.cluster.device_specs import DEVICES
from dtf.examples.transformer import GPT, Config
from dtf.parallel.planner.choice import rank_layouts, spelled
from dtf.parallel.planner.estimate import Cluster
from dtf.parallel.planner.profile import profile
from tests.lab import commands, layouts
from tests.lab.models import assert_same, mlp
from tests.lab.ranks import on_ranks, run_ranks


def large(width, layers=32, context=4096):
    with torch.device("meta"):
        return GPT(Config(layers, 32, width, context))


def best(model, machines=1, network_gb_s=12.5, length=4096, batch_size=256):
    options = dtf.Auto(example=torch.zeros(1, length, dtype=torch.long), batch_size=batch_size)
    return rank_layouts(model, options, torch.bfloat16, Cluster(DEVICES["h100"], 8 * machines, 8, network_gb_s)).best


def test_the_profile_counts_what_autograd_keeps_and_what_the_layers_compute():
    model, tokens = layouts.build("gpt", 1), torch.zeros(2, 16, dtype=torch.long)
    (block,) = profile(model, tokens, None, on_gpu=False).blocks.values()
    weights, kept = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}, {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        output = model.blocks[0](torch.zeros(2, 16, 16, requires_grad=True))
    assert output.requires_grad and block.saved == sum(size for key, size in kept.items() if key not in weights)
    assert block.flops == 32 * (2 * 12 * 16**2 + 2 * 16 * 16)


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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("absent.py:build", "Cannot build"),
        ("torch.nn:Identity", "Say what a sample is"),
        ("x --input-shape 3x", "sizes"),
    ],
)
def test_the_commands_errors(words, message):
    done = commands.dtf("plan", *words.split())
    assert done.returncode == 2 and message in done.stderr
