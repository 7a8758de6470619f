"""Checkpoints, weights and first values do not depend on the layout."""

import ctypes
import itertools
import json
import math
import random
import resource
import shutil
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import dtf
from dtf.checkpoint.format.shard_spec import ShardSpec, chunk
from dtf.checkpoint.weights import folders
from tests.lab import layouts
from tests.lab.models import assert_same
from tests.lab.ranks import alone, on_ranks, run_ranks

LAYOUTS = ["data", "sharded", "tensor", "pipeline", "context", "sharded tensor", "sharded tensor pipeline"]


def under(kinds, fn):
    sizes = dict.fromkeys(kinds.split(), 2)
    return on_ranks(math.prod(sizes.values()), fn, sizes)


def train(name, kinds, steps, directory="run"):
    return [
        dict(result["state"]) for result in under(kinds, lambda sizes: layouts.train(name, sizes, steps, directory))
    ]


@pytest.mark.long
def test_one_run_through_every_layout_in_turn():
    for steps, kinds in enumerate(LAYOUTS, 1):
        train("gpt2", kinds, steps)
    assert_same(train("gpt2", "data", 8), dict(layouts.reference("gpt2", 8)["state"]), 1e-9)


@pytest.mark.long
@pytest.mark.parametrize("first", LAYOUTS)
def test_from_any_layout_to_any_other(first):
    train("gpt", first, 1, "start")
    expected = dict(layouts.reference("gpt")["state"])
    for second in LAYOUTS:
        assert_same(train("gpt", second, 3, shutil.copytree("start", second)), expected, 1e-9)


@pytest.mark.slow
def test_a_resumed_run_is_bit_identical():
    train("gpt", "sharded pipeline", 2)
    assert_same(train("gpt", "sharded pipeline", 4), train("gpt", "sharded pipeline", 4, "unbroken")[0], 0)


def test_pieces_of_pieces_cover_the_whole_once():
    generator = random.Random(0)
    for _ in range(100):
        rows, size, shards = generator.randint(1, 7), generator.randint(1, 3), generator.randint(1, 4)
        whole = torch.rand(3 * rows, 5) + 1
        total, dim = torch.zeros_like(whole), generator.randint(0, 1)
        for rank, shard in itertools.product(range(size), range(shards)):
            fused = [tuple(part * rows + at for at in chunk(rows, rank, size)) for part in range(3)]
            outer = ShardSpec.whole(whole.shape).narrowed(dim, [chunk(5, rank, size)] if dim else fused)
            start, stop = chunk(outer.local_shape[0], shard, shards)
            piece, placed = outer.narrowed(0, [(start, stop)]), torch.zeros_like(whole)
            assert piece.cut(whole, "cpu").equal(outer.cut(whole, "cpu")[start:stop])
            piece.place(piece.cut(whole, "cpu"), placed)
            total += placed
        assert total.equal(whole)


@pytest.mark.slow
def test_saving_in_the_background_frozen_pieces_and_a_full_disk():
    def job():
        module = layouts.build("gpt")
        module.blocks[3].requires_grad_(False)
        model = dtf.DistributedModel(module, {"sharded": 2, "pipeline": 2})
        checkpointer, before = dtf.Checkpointer(model, directory="run"), model.state_dict()
        for step in (1, 2):
            checkpointer.save(step)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.zero_()
        checkpointer.wait()
        resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
        checkpointer.save(3)
        with pytest.raises(dtf.DtfError, match="step 3 could not be written"):
            checkpointer.wait()
        with pytest.raises(dtf.DtfError, match="Cannot write"):
            dtf.save(model, "folder")
        assert checkpointer.resume() == 2
        assert_same([model.state_dict()], before, 0)

    on_ranks(4, job)
    assert [path.stat().st_nlink for path in Path("run").rglob("frozen-*.safetensors")] == [2] * 4


def on_meta(name):
    with torch.device("meta"):
        return layouts.build(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt", "llama"])
def test_a_model_from_the_meta_device_starts_alike_under_every_layout(name):
    def job(sizes):
        return dict(dtf.DistributedModel(on_meta(name), sizes).state_dict())

    def plainly():
        model, plain = dtf.DistributedModel(on_meta(name)), layouts.build(name)
        spreads = [{key: value.std() for key, value in net.state_dict().items()} for net in (model, plain)]
        torch.testing.assert_close(*spreads, rtol=0.25, atol=0)  # The model's own initialisation was used.
        torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()))
        second = dtf.DistributedModel(plain.to("meta"))
        assert not next(second.parameters()).equal(next(model.parameters()))
        return dict(model.state_dict())

    assert_same(under("sharded tensor pipeline", job) + under("data", job), alone(plainly), 0)


def test_every_stage_of_a_model_from_the_meta_device_has_its_rotary_angles():
    def job():
        model, tokens = dtf.DistributedModel(on_meta("llama"), "pipeline"), torch.arange(24).view(2, 12)
        plain = layouts.build("llama")
        model.load_state_dict(plain.state_dict())
        run = dtf.Run(tokens, model, torch.optim.SGD(model.parameters()), steps=0, batch_size=2)
        torch.testing.assert_close(
            run.predict(tokens, lambda output, _: output.logits), plain(tokens).logits, rtol=0, atol=1e-9
        )

    on_ranks(2, job)


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_more_than_a_block_exists_whole_at_once():
    def job():
        def peak_mib():
            return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024

        ctypes.CDLL(None).mallopt(-3, 1 << 16)  # Freed tensors then go back to the system at once.
        dtf.DistributedModel(nn.Linear(4, 4), "sharded")
        before = peak_mib()
        with torch.device("meta"):
            module = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(64)))
        model = dtf.DistributedModel(module, "sharded")
        dtf.save(model, "big.safetensors")
        dtf.load(model, "big.safetensors")
        return (peak_mib() - before) / 512

    assert max(on_ranks(4, job)) < 0.4


@pytest.mark.parametrize("dtype", [torch.float64, torch.bool])
def test_what_nothing_initialises_must_be_loaded(dtype):
    class Scaled(nn.Linear):
        def __init__(self):
            super().__init__(2, 2)
            self.gain = (nn.Parameter if dtype.is_floating_point else nn.Buffer)(torch.empty(2, dtype=dtype))

    def job():
        dtf.init()  # Without it, every rank would write the file.
        dtf.save(Scaled(), "model.safetensors")
        with torch.device("meta"):
            module = Scaled()
        model = dtf.DistributedModel(module, "sharded")
        with pytest.raises(dtf.DtfError, match="gain was built on the meta device"):
            model(torch.ones(2))
        dtf.load(model, "model.safetensors")
        return model(torch.ones(2)).isfinite().all()

    assert all(on_ranks(2, job))


@pytest.mark.slow
def test_a_folder_goes_to_transformers_and_back():
    import transformers

    def job(sizes):
        folders._FILE_BYTES = 40_000
        model = dtf.DistributedModel(on_meta("gpt2"), sizes)
        dtf.load(model, "theirs")
        dtf.save(model, "ours")
        dtf.save(model, "one.safetensors")
        dtf.load(model, "ours")
        return model.state_dict()

    original = layouts.build("gpt2").double()
    original.save_pretrained("theirs", max_shard_size=30_000)
    Path("ours").mkdir()
    Path("ours/model.safetensors").write_text("an earlier model, which Transformers would prefer")
    states = under("sharded tensor pipeline", job)
    reopened = transformers.AutoModelForCausalLM.from_pretrained("ours")
    assert_same(
        [*states, dict(reopened.state_dict()), safetensors.torch.load_file("one.safetensors")],
        dict(original.state_dict()),
        0,
    )
    assert len(set(json.loads(Path("ours/model.safetensors.index.json").read_text())["weight_map"].values())) == 4


def test_a_file_that_only_the_last_stage_would_refuse():
    def job():
        dtf.init()  # Without it, every rank would write the file.
        dtf.save(layouts.build("gpt", 3), "short.safetensors")
        dtf.load(dtf.DistributedModel(layouts.build("gpt"), "pipeline"), "short.safetensors")

    assert all("blocks.3.attention_norm.weight is missing" in end.error for end in run_ranks(2, job))
