"""State that is not finite never replaces state that is."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import dtf
from dtf.checkpoint import inspection
from dtf.checkpoint.format import finite
from dtf.checkpoint.format.manifest import FileChecksum, Manifest
from dtf.checkpoint.weights.export import export
from dtf.files import sha256
from tests.lab import commands, layouts, marks
from tests.lab.models import metrics, mlp, noisy_net, points, train
from tests.lab.ranks import alone, on_ranks, run_ranks

pytestmark = pytest.mark.slow


def kept(directory="run"):
    return [int(path.name.removeprefix("step-")) for path in sorted(Path(directory, "checkpoints").glob("step-*"))]


def assert_all_finite(directory="run"):
    for file in Path(directory, "checkpoints").glob("*/[mo]*.safetensors"):
        assert all(tensor.isfinite().all() for tensor in safetensors.torch.load_file(file).values()), file


def test_a_launch_that_diverges_fails_once_and_keeps_what_was_good():
    dtf.save(mlp(), "model.safetensors")
    before = Path("model.safetensors").read_bytes()
    program = commands.script("""
        import torch, dtf
        model = dtf.DistributedModel(torch.nn.Linear(2, 1))
        optimizer = torch.optim.AdamW(model.parameters())
        for step in dtf.Run(torch.ones(8, 2), model, optimizer, steps=30, batch_size=2, checkpoint_every=2):
            for x in step:
                step.backward(model(x).mean() * (torch.nan if step.number == 7 and dtf.init().rank else 1))
            optimizer.step()
            optimizer.zero_grad()
        dtf.save(model, "model.safetensors")
    """)
    done = commands.dtf("launch", "-n", "2", "--run-dir", "run", program)
    assert done.returncode == 1 and "Starting again" not in done.stderr, done.stderr
    assert "model.weight holds NaN" in done.stderr and "run/checkpoints/step-00000006" in done.stderr
    assert kept() == [2, 4, 6] and Path("model.safetensors").read_bytes() == before
    assert_all_finite()
    assert commands.dtf("checkpoint", "verify", "run").returncode == 0


@pytest.mark.parametrize("parallelism", ["sharded", "pipeline", *marks.long("tensor")])
def test_one_ranks_part_of_a_split_model_stops_all_ranks(parallelism):
    def job():
        model = dtf.DistributedModel(layouts.build("gpt"), parallelism)
        optimizer = layouts.adam(model)
        options = {"steps": 9, "batch_size": 4, "checkpoint_every": 1, "collate_fn": layouts.collate}
        for step in dtf.Run(layouts.texts(), model, optimizer, directory="run", **options):
            step.forward_backward(layouts.loss_of, inputs=layouts.inputs_for("gpt"))
            optimizer.step()
            optimizer.zero_grad()
            if step.number == 3 and dtf.init().rank == 1:
                [*optimizer.state.values()][-1]["exp_avg_sq"].detach().fill_(math.inf)

    for end in run_ranks(2, job):
        assert end.error.startswith("Diverged: After 4 steps") and "step-00000003" in end.error, end.stderr
    assert kept() == [1, 2, 3]
    assert_all_finite()


def test_running_statistics_count_though_the_loss_is_finite():
    def job():
        model = noisy_net()
        optimizer = torch.optim.SGD(model.parameters())
        run = dtf.Run(points(), model, optimizer, steps=5, batch_size=10, checkpoint_every=2, directory="run")
        train(run, model, optimizer, lambda step: step.number == 4 and model[1].running_var.fill_(math.inf))

    (end,) = run_ranks(1, job)
    assert "model.1.running_var holds infinity" in end.error and kept() == [2, 4]


def test_a_run_stops_at_its_loss_and_not_only_at_its_next_checkpoint():
    def job():
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=1e308)
        train(dtf.Run(points(), model, optimizer, steps=10**6, batch_size=10, directory="run"), model, optimizer)

    (end,) = run_ranks(1, job)
    assert end.error.startswith("Diverged") and "It has no checkpoint" in end.error
    assert len(metrics("run")) < 5000 and not kept()


@pytest.mark.parametrize(("bad_steps", "goes_on"), [(range(3, 22), True), (range(3, 23), False)])
def test_steps_that_fp16_skips_are_no_failure_until_the_loss_stays_bad(bad_steps, goes_on):
    def job():
        model = dtf.DistributedModel(mlp().float(), precision="fp16")
        optimizer = torch.optim.AdamW(model.parameters())
        for step in dtf.Run(points(), model, optimizer, steps=26, batch_size=10, checkpoint_every=1, directory="run"):
            optimizer.zero_grad()  # So that the checkpoints hold the gradients that have overflowed.
            for x, y in step:
                step.backward(F.cross_entropy(model(x.float()), y) * (math.inf if step.number in bad_steps else 1))
            optimizer.step()

    (end,) = run_ranks(1, job)
    assert end.code == 0 if goes_on else "20 steps in a row, from step 3" in end.error, end.stderr
    assert kept()[-1] == (26 if goes_on else 22)
    assert_all_finite()


def test_steps_of_no_weight_are_no_failure():
    def job():
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters())
        for step in dtf.Run(points(), model, optimizer, steps=25, batch_size=10, directory="run"):
            for x, y in step:
                step.backward(F.cross_entropy(model(x), torch.full_like(y, -100)), weight=torch.tensor(0))
            optimizer.step()
            optimizer.zero_grad()

    alone(job)
    assert kept() == [25]


class Masked(nn.Module):
    def __init__(self, garbage):
        super().__init__()
        self.layers = mlp()
        self.forbidden = nn.Parameter(torch.tensor([0, 0, -math.inf]))
        self.unused = nn.Parameter(torch.tensor([garbage]))
        self.register_buffer("lowest", torch.tensor(math.inf))
        self.register_buffer("mask", torch.zeros(2))

    def forward(self, x):
        self.mask[0] = -math.inf
        return self.layers(x) + self.forbidden.softmax(0)


def test_masks_and_what_a_model_was_built_with_are_no_failure():
    def job(steps, garbage):
        model = Masked(garbage)
        optimizer = torch.optim.Adam(model.parameters())
        options = {"steps": steps, "batch_size": 10, "state": {"notes": {"best": torch.tensor([math.nan])}}}
        dtf.save(model, "model.safetensors") if steps == 2 else None
        train(dtf.Run(points(), model, optimizer, directory="run", **options), model, optimizer)
        dtf.save(model, "model.safetensors")

    alone(job, 2, math.nan)
    alone(job, 4, 0.0)
    assert [status.state for status in inspection.survey("run", verify=True)] == ["whole", "whole"]


@pytest.mark.parametrize("every", [1, 4])
def test_a_plain_loop_fails_at_its_next_save_or_its_end(every):
    def job():
        model = dtf.DistributedModel(mlp())
        with dtf.Checkpointer(model, directory="run", every=every) as checkpointer:
            for step in range(1, 7):
                if step == 5:
                    model.module[0].bias.detach().fill_(-math.inf)
                checkpointer.after_step(step)

    for end in run_ranks(2, job):
        assert "model.0.bias holds minus infinity" in end.error and "step-00000004" in end.error, end.stderr
    assert kept()[-1] == 4


@pytest.mark.parametrize("case", ["nan at the start", "nan that comes back", "master weights"])
def test_nan_is_not_expected_for_good(case):
    def job():
        model, master = nn.Linear(2, 2), torch.zeros(2, requires_grad=True)
        spoilt = (master if case == "master weights" else model.bias).detach()
        spoilt.fill_(0 if case == "master weights" else math.nan)
        checkpointer = dtf.Checkpointer(model, torch.optim.SGD([master, *model.parameters()]), directory="run")
        if case == "nan that comes back":
            checkpointer.resume()
            spoilt.zero_()
            checkpointer.save(1)
        spoilt.fill_(math.nan)
        with pytest.raises(dtf.DtfError, match="holds NaN"):
            checkpointer.save(2)

    alone(job)


def test_a_diverged_trial_does_not_stop_the_next_nor_does_a_new_or_lazy_module():
    def trial(name, loss, **state):
        history = dtf.History(name)
        with dtf.Checkpointer(nn.Linear(2, 2), directory=name, state=state, allow_changes=True, every=30) as keeper:
            for step in range(start := keeper.resume(), start + 30):
                history.log(step, loss=loss)
                keeper.after_step(step + 1)

    def job():
        with pytest.raises(dtf.DtfError, match="20 steps in a row"):
            trial("first", math.nan)
        trial("run", 1.0)
        trial("run", 1.0, added=Masked(0.0))
        dtf.Checkpointer(nn.LazyLinear(2), directory="lazy")

    alone(job)
    assert kept() == [30, 60]


def test_a_checkpoint_that_was_written_unchecked_is_found_out():
    def job(steps):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters())
        run = dtf.Run(points(), model, optimizer, steps=steps, batch_size=10, checkpoint_every=1, directory="run")
        train(run, model, optimizer)

    alone(job, 2)
    folder = Path("run/checkpoints/step-00000002")
    manifest, file = Manifest.read(folder), folder / "model.safetensors"
    safetensors.torch.save_file({name: t * math.nan for name, t in safetensors.torch.load_file(file).items()}, file)
    del manifest.state["values"][finite.EXPECTED]
    manifest.shards[file.name] = FileChecksum(file.stat().st_size, sha256(file))
    (folder / "manifest.json").write_bytes(manifest.to_bytes())
    done = commands.dtf("checkpoint", "verify", "--json", "run")
    assert done.returncode == 1 and [row["state"] for row in json.loads(done.stdout)] == ["whole", "not finite"]
    assert export("run", "exported.safetensors", "0") == 1
    (end,) = run_ranks(1, job, 9)
    assert "step-00000002, the state of model.0.weight holds NaN" in end.error and kept() == [1, 2]


@pytest.mark.parametrize("kind", ["file", "folder", "adapter", "written by torch"])
def test_saved_weights_are_not_replaced_by_nan(kind):
    def contents(path):
        return {file.name: file.read_bytes() for file in (path.iterdir() if path.is_dir() else [path])}

    def job():
        model = layouts.build("llama", 2)
        if kind == "adapter":
            import peft

            model = peft.get_peft_model(model, peft.LoraConfig(r=2))
        path = Path({"file": "model.safetensors", "written by torch": "model.pt"}.get(kind, "saved"))
        if kind == "written by torch":
            torch.save(model.state_dict(), path) if dtf.init().rank == 0 else None
        model = dtf.DistributedModel(model, "sharded")
        dtf.barrier() if kind == "written by torch" else dtf.save(model, path)
        before = contents(path)
        if dtf.init().rank == 1:
            [p for p in model.parameters() if p.requires_grad][-1].detach().fill_(math.nan)
        with pytest.raises(dtf.DtfError, match="holds NaN, so these weights do not replace"):
            dtf.save(model, path)
        assert contents(path) == before
        dtf.save(model, "to-look-at.safetensors")

    on_ranks(2, job)
    assert not [*Path().rglob(".*partial*")]


def test_jax():
    program = commands.script("""
        import jax.numpy as jnp, pytest, dtf, dtf.jax as dj
        state = {"w": jnp.ones(2), "mask": jnp.array([0, -jnp.inf]), "temperature": jnp.ones(())}
        run = dj.Run(None, state, steps=9, checkpoint_every=1, directory="run")
        with pytest.raises(dtf.DtfError, match="After 5 steps, the state of temperature holds NaN.*step-00000004"):
            for step in run:
                factor = jnp.nan if step.number == 4 else 2
                run.state = {**run.state, "temperature": run.state["temperature"] * factor}
        dj.save(state, "model.safetensors")
        with pytest.raises(dtf.DtfError, match="do not replace"):
            dj.save(run.state, "model.safetensors")
        assert dj.load(state, "model.safetensors")["w"].tolist() == [1, 1]
    """)
    done = subprocess.run([sys.executable, program], capture_output=True, text=True, timeout=180)
    assert done.returncode == 0 and kept() == [2, 3, 4], done.stderr


@pytest.mark.parametrize("seed", range(3))
def test_the_scan_of_a_file_agrees_with_torch(seed):
    generator, stored, expected = torch.Generator().manual_seed(seed), {}, {}
    for dtype in (torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64):
        limit = torch.finfo(dtype).max
        choices = torch.tensor(
            [0, -0.0, 1, limit, -limit, math.inf, -math.inf, math.nan, -math.nan], dtype=torch.float64
        )
        for length in (0, 1, 2, 3, 4) * 4:
            values = choices[torch.randint(len(choices), (length,), generator=generator)]
            stored[name := str(len(stored))] = values.to(dtype)
            holds = {"NaN": values.isnan(), "infinity": values.isposinf(), "minus infinity": values.isneginf()}
            expected[name] = [kind for kind in holds if holds[kind].any()]
    stored["whole numbers"] = torch.tensor([0x7F800000, -1], dtype=torch.int32)
    safetensors.torch.save_file(stored, "file")
    assert finite.scan([Path("file")]) == {name: kinds for name, kinds in expected.items() if kinds}
