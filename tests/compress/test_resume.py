import pytest
import torch

import dtf
from dtf.compress import autotune
from tests.lab import commands
from tests.lab.codecs import SMALL_BUCKETS, assert_identical, codec_named, flat, loss_on, net, on_machines, owed
from tests.lab.hosts import hosts, require
from tests.lab.marks import long
from tests.lab.models import points
from tests.lab.ranks import on_ranks, run_ranks

pytestmark = pytest.mark.slow


def train(name, directory, steps, parallelism=SMALL_BUCKETS, **options):
    model = dtf.DistributedModel(net(), parallelism, codec_named(name))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, amsgrad=True)
    for step in dtf.Run(
        points(), model, optimizer, steps=steps, batch_size=12, directory=directory, checkpoint_every=2, **options
    ):
        for batch in step:
            step.backward(loss_on(model, batch))
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.mark.parametrize(
    ("size", "machines", "parallelism", "names"),
    [
        (3, None, SMALL_BUCKETS, ["bf16", "int8", "int4", "powersgd", "sparse", "signs"]),
        (3, (0, 1, 1), "data", ["int8", "sparse"]),
        (2, None, "sharded", ["int4"]),
        *long((4, None, {"data": 2, "sharded": 2}, ["powersgd", "sparse"])),
    ],
    ids=str,
)
def test_a_resumed_run_is_bit_identical(size, machines, parallelism, names):
    def job(folder, steps):
        on_machines(machines)
        return [train(name, f"{folder}/{name}", steps, parallelism).state_dict() for name in names]

    unbroken = on_ranks(size, lambda: job("broken", 3) and job("unbroken", 6))
    assert_identical(unbroken + on_ranks(size, job, "broken", 6))


@pytest.mark.long
@pytest.mark.parametrize(("before", "after"), [(3, 2), (2, 3)])
def test_on_another_number_of_ranks_the_same_is_owed(before, after):
    def job():
        return [dtf.all_reduce(owed(train(name, name, 3))) for name in ("int4", "powersgd", "sparse")]

    def going_on():
        return job(), [flat(train(name, name, 5).parameters()) for name in ("int4", "powersgd", "sparse")]

    totals, ranks = on_ranks(before, job)[0], on_ranks(after, going_on)
    assert all(total.norm() > 1e-3 for total in totals)
    torch.testing.assert_close(ranks[0][0], totals, rtol=0, atol=1e-7)
    assert_identical([weights for _, weights in ranks])


@pytest.mark.parametrize(
    ("size", "name", "parallelism"), [(1, "sparse", "data"), (2, None, "data"), (2, "int8", "sharded")]
)
def test_residuals_that_do_not_suit_the_job_are_dropped(size, name, parallelism):
    weights = on_ranks(2, lambda: train("sparse", "run", 3).state_dict())[0]
    ends = run_ranks(
        size, lambda: [train(name, "run", steps, parallelism, allow_changes=True).state_dict() for steps in (3, 5)]
    )
    assert all(end.code == 0 for end in ends), ends
    assert_identical([weights, ends[0].value[0]])
    assert "residuals of sparse do not suit this job" in ends[0].stderr


def test_a_plain_loop_resumes_too_though_its_checkpointer_has_the_bare_module():
    def job(directory, steps):
        module = net()
        optimizer = torch.optim.Adam(module.parameters())
        checkpointer = dtf.Checkpointer(module, optimizer, directory=directory)
        model = dtf.DistributedModel(module, gradient_compression="sparse")
        model.attach(optimizer)
        for step in range(checkpointer.resume(), steps):
            loss_on(model, points()[step + model.data_rank :: 7]).backward()
            optimizer.step()
            optimizer.zero_grad()
            checkpointer.save(step + 1)
        checkpointer.wait()
        return model.state_dict()

    unbroken = on_ranks(2, lambda: job("broken", 2) and job("unbroken", 4))
    assert_identical(unbroken + on_ranks(2, job, "broken", 4))


@pytest.mark.parametrize(("first", "second"), [("int8", None), (None, "bf16")])
def test_dtfs_choice_stands_until_the_size_changes(first, second):
    def job(decision, directory, steps):
        autotune.decide = lambda *_: decision
        model = train(True, directory, steps, "data")
        return model.gradient_compression and str(model.gradient_compression), flat(model.parameters())

    _, expected = on_ranks(3, lambda: job(first, "broken", 3) and job(first, "unbroken", 6))[0]
    codec, weights = on_ranks(3, job, second, "broken", 6)[0]
    assert codec == first and torch.equal(weights, expected)
    assert on_ranks(2, job, second, "broken", 7)[0][0] == second


@pytest.mark.long
def test_residuals_are_saved_over_mpi_too():
    require("mpiexec")
    program = commands.script("""
        import dtf
        from tests.compress.test_resume import assert_identical, train
        dtf.init("mpi")
        for name in ("int8", "sparse"):
            runs = [(name, 3), (name, 5), (f"{name} unbroken", 5)]
            assert_identical([train(name, *run).state_dict() for run in runs][1:])
    """)
    with hosts("alpha") as (host,):
        done = host.dtf("launch", "--mpi", "-n", 3, program)
    assert done.returncode == 0 and "at step 3" in done.stderr, done.stderr
