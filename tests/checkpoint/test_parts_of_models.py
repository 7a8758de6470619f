"""Saving and loading modules in and around a split model. Nothing is written that no rank has filled."""

import itertools
import random
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import dtf
from dtf.checkpoint.format.shard_spec import ShardSpec, covers
from dtf.checkpoint.torch.pieces import mark
from dtf.checkpoint.torch.transfer import TensorGather
from tests.checkpoint.test_across_layouts import under
from tests.lab import layouts, marks
from tests.lab.models import mlp
from tests.lab.ranks import on_ranks


def assert_equal(ours, theirs):
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("kinds", ["sharded", "tensor", "pipeline", *marks.long("sharded tensor pipeline", "context")])
def test_any_module_in_or_around_a_split_model(kinds):
    choices = [
        lambda model: model.transformer,
        lambda model: model.transformer.h[0].attn,
        lambda model: model.transformer.h[3],
        lambda model: model.lm_head,
        lambda model: nn.ModuleDict({"net": model, "extra": mlp()}),
        lambda model: nn.Sequential(model.transformer.h[3], model.transformer.h[0]),
    ]

    def job(sizes):
        model, plain = dtf.DistributedModel(layouts.build("gpt2"), sizes), layouts.build("gpt2")
        for choose in choices:
            dtf.save(choose(model), "part.safetensors")
            assert_equal(safetensors.torch.load_file("part.safetensors"), choose(plain).state_dict())
            for parameter in choose(plain).parameters():
                parameter.data += 1
            dtf.save(choose(plain), "changed.safetensors")
            dtf.load(choose(model), "changed.safetensors")
            assert_equal(model.state_dict(), plain.state_dict())
        dtf.save(model.float(), "float.safetensors")
        assert_equal(safetensors.torch.load_file("float.safetensors"), plain.float().state_dict())

    under(kinds, job)


def test_a_tied_weight_loads_into_a_stage_that_lacks_it():
    def job():
        dtf.init()  # Without it, every rank would write the file.
        plain = layouts.build("gpt2")
        plain.lm_head.weight.data += 1
        dtf.save(plain, "folder")
        model = dtf.DistributedModel(layouts.build("gpt2"), "pipeline")
        dtf.load(model, "folder")
        assert_equal(model.state_dict(), plain.state_dict())

    on_ranks(3, job)


@pytest.mark.slow
def test_save_pretrained_takes_a_whole_state():
    def job(sizes):
        import transformers

        model = dtf.DistributedModel(layouts.build("gpt2"), sizes)
        model.module.save_pretrained("folder", state_dict=model.state_dict())
        dtf.barrier()
        reopened = transformers.AutoModelForCausalLM.from_pretrained("folder")
        assert_equal(reopened.state_dict(), layouts.build("gpt2").state_dict())

    under("pipeline", job)


def test_a_model_that_the_script_has_sharded_itself():
    def job():
        from torch.distributed.fsdp import fully_shard

        dtf.init()
        model, plain = fully_shard(mlp()), mlp()
        dtf.save(model, "model.safetensors")
        assert_equal(safetensors.torch.load_file("model.safetensors"), plain.state_dict())
        for parameter in plain.parameters():
            parameter.data += 1
        dtf.save(plain, "model.safetensors")
        dtf.load(model, "model.safetensors")
        assert_equal({name: value.full_tensor() for name, value in model.state_dict().items()}, plain.state_dict())

    on_ranks(3, job)


@pytest.mark.parametrize("layout", ["data", "sharded"])
def test_tensors_without_values_are_not_saved(layout):
    def build():
        return nn.Sequential(nn.Linear(2, 2), nn.ParameterList([torch.empty(2)]))

    def job():
        dtf.init()  # Without it, every rank would write the file.
        with torch.device("meta"):
            module = build()
        dtf.save(nn.ParameterList([torch.ones(2)]), "ones.safetensors")
        with pytest.raises(dtf.DtfError, match=r"0\.weight was built on the meta device"):
            dtf.save(module, "never")
        with pytest.raises(dtf.DtfError, match="Wrap the model"):
            dtf.load(module[1], "ones.safetensors")
        model = dtf.DistributedModel(module, layout)
        for part in (model, model[1], nn.Sequential(model)):
            with pytest.raises(dtf.DtfError, match="0 was built on the meta device"):
                dtf.save(part, "never")
        dtf.load(model[1], "ones.safetensors")
        dtf.save(model, "model.safetensors")

    on_ranks(2, job)
    assert not Path("never").exists()
    assert safetensors.torch.load_file("model.safetensors")["1.0"].tolist() == [1, 1]


def test_pieces_that_do_not_make_up_their_tensor_are_refused():
    def job():
        rank, half = dtf.init().rank, ShardSpec.whole([4]).narrowed(0, [(0, 2)])
        for message, tensor in [
            ("Only a part of x", mark(torch.ones(2), half)),
            ("part of x does not fit", mark(torch.ones(3), half)),
            ("part of x does not fit", torch.ones(2 + rank)),
        ]:
            with pytest.raises(dtf.DtfError, match=message):
                TensorGather({"x": tensor}, split=True)

    on_ranks(2, job)


def test_covering_against_counting_elements():
    draw, answers = random.Random(0), set()
    for _ in range(300):
        shape = [draw.randint(0, 4) for _ in range(draw.randint(0, 3))]
        parts, held = [], torch.zeros(shape)
        for _ in range(draw.randint(1, 8)):
            edges = [sorted(draw.choices(range(length + 1), k=4)) for length in shape]
            parts.append(ShardSpec(tuple(shape), tuple(tuple(itertools.pairwise(found))[::2] for found in edges)))
            parts[-1].place(torch.ones(parts[-1].local_shape), held)
        assert covers(parts) == bool(held.all())
        answers.add(covers(parts))
    assert answers == {True, False}
