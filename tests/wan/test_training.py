"""Real jobs on three islands."""

import re

import pytest
import torch
import torch.nn.functional as F

from tests.lab.commands import dtf, script
from tests.wan import scenarios
from tests.wan.conftest import alone, results, submit

pytestmark = pytest.mark.slow

TORCH_ALONE = """
import os, torch, torch.distributed as dist
from torch.distributed import init_process_group

init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
assert (rank, size) == (int(os.environ["RANK"]), 4)
own = lambda: torch.tensor([rank, 1.0])

dist.all_reduce(x := own(), async_op=True).wait(); assert x.tolist() == [6, 4]
dist.all_reduce(x := own(), dist.ReduceOp.AVG, dist.new_group(range(4))); assert x.tolist() == [1.5, 1]
dist.reduce(x := own(), 2, dist.ReduceOp.MAX); assert x[0] == (3 if rank == 2 else rank)
dist.broadcast(x := own(), 3); assert x[0] == 3
dist.all_gather_object(names := [None] * 4, "x" * rank); assert names == ["", "x", "xx", "xxx"]
dist.all_gather_into_tensor(x := torch.empty(8), own()); assert x[::2].tolist() == [0, 1, 2, 3]
dist.gather(own(), x := list(torch.empty(4, 2)) if rank == 1 else None, 1); assert rank != 1 or x[3][0] == 3
dist.scatter(x := torch.empty(1), list(torch.arange(4.0)[:, None]) if rank == 2 else None, 2); assert x == rank
dist.reduce_scatter_tensor(x := torch.empty(1), torch.arange(4.0)); assert x == 4 * rank
dist.all_to_all_single(x := torch.empty(4), torch.arange(4.0) + 10 * rank); assert x[3] == 30 + rank
dist.barrier()
for refused in lambda: dist.new_group([0, 1]), lambda: dist.send(own(), (rank + 1) % 4):
    try:
        refused()
    except Exception as error:
        assert "Every island takes part" in str(error)
    else:
        raise AssertionError

def train(wrap, part):
    torch.manual_seed(0)
    net, x = torch.nn.Linear(4, 2).double(), torch.randn(8, 4).double()
    model, optimizer = wrap(net), torch.optim.Adam(net.parameters(), 0.1)
    for _ in range(60):
        model(x[part]).sin().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return net.weight

across = train(torch.nn.parallel.DistributedDataParallel, slice(rank, None, 4))
torch.testing.assert_close(across, train(lambda model: model, slice(None)), rtol=0, atol=1e-9)
dist.destroy_process_group()
print("rank", rank, "is right")
"""


def plain_torch():
    net, (x, y) = scenarios.Net(), scenarios.data().tensors
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
    batches = list(zip(x.split(scenarios.BATCH), y.split(scenarios.BATCH), strict=True)) * 3
    for inputs, labels in batches[: scenarios.STEPS]:
        F.cross_entropy(net(inputs), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    return dict(net.state_dict())


def test_islands_train_the_model_of_one_process(trio):
    exact = ["plain", "norms", "sharded", "tokens_from_a_stream", "a_stream_in_shards", "two_models_and_a_stop"]
    others = ["collectives", "first_weights_of_rank_0", "one_rank_stops", "fp16", "own_samples", "refused_layouts"]
    found, log = results(job := submit(trio, *exact, *others, "broken_off", "plain_loop"))
    assert (job.status().ranks, job.status().error) == (4, None)
    torch.testing.assert_close(found, alone(*exact, "plain_loop"), rtol=0, atol=1e-9)
    del found["plain"]["losses"]
    torch.testing.assert_close(found["plain"], plain_torch(), rtol=0, atol=1e-9)
    assert "in 3 island(s) that rounds join" in log and re.search(r"each of the 3 island\(s\) uploads [\d.]+ kB", log)
    assert "left out" not in log and not list(trio.server.home.glob("rooms/*/rounds/*"))


@pytest.mark.long
def test_islands_have_the_same_muon_steps_and_moving_average(trio):
    found, _ = results(submit(trio, "muon_and_average", "average_under_local_steps"))
    torch.testing.assert_close(found, alone("muon_and_average"), rtol=0, atol=1e-9)


@pytest.mark.long
def test_every_codec_trains_and_sends_less(trio):
    found, log = results(submit(trio, *scenarios.CODECS))
    print(found)
    exact = found.pop("exact")
    assert exact["loss"] < 0.7 and "left out" not in log
    for name, result in found.items():
        assert result["loss"] < 0.9, name
        assert result["bytes"] < exact["bytes"] / (20 if "sparse" in name else 3), name


@pytest.mark.long
def test_a_script_without_dtf_gets_a_process_group_of_all_ranks(trio):
    done = dtf("submit", *trio.flags, "-n", 4, "-f", script(TORCH_ALONE))
    assert done.returncode == 0, done.stdout + done.stderr
    assert sorted(re.findall(r"rank (\d) is right", done.stdout)) == list("0123")
    assert "3 island(s), which rounds through the server join" in done.stderr


@pytest.mark.long
def test_bad_blobs_never_reach_the_weights(trio):
    found, log = results(submit(trio, "wrong_values", "wrong_size", "wrong_index", "poisoned_sample", "outlier"))
    torch.testing.assert_close(found, dict.fromkeys(found, plain_torch()), rtol=0, atol=1e-9)
    for fault in "that is not finite", "times the usual largest", "the wrong size", "an index out of range":
        assert re.search(f"the blob of cy .*{fault}, and is left out", log)
    assert "the gradients are not finite, so they change nothing" in log
    refused = re.findall(r"update of step (\d+), the blob", log.partition("Scenario outlier")[2])
    assert {*refused} <= {"2", "6", "10", "14", "18"}, "an island was doubted in a step without an outlier"


@pytest.mark.long
def test_replays_and_a_loss_over_the_whole_batch_are_refused(trio):
    info = submit(trio, "contrastive").wait(100)
    assert info.state == "failed" and "gathers the whole batch" in info.error, info


@pytest.mark.long
def test_a_job_that_diverges_fails_and_names_its_last_good_checkpoint(trio):
    job = submit(trio, "diverging")
    info, log = job.wait(200), "".join(job.logs())
    assert (info.state, info.attempts) == ("failed", 1), log
    assert re.search(r"holds NaN.* last good checkpoint is \S+step-00000004", info.error), log


@pytest.mark.long
def test_a_late_island_catches_up_and_a_drifted_one_is_repaired(trio):
    job = submit(trio, "late_and_drifting", STEPS="150", PAUSE_S="0.07", DTF_ROUND_PATIENCE="1")
    found, log = results(job)
    torch.testing.assert_close(found, alone("late_and_drifting", STEPS="150"), rtol=0, atol=1e-9)
    assert "bo missed the deadline" in log and "bo has caught up and joins" in log
    assert "the blob of cy comes from weights that have drifted" in log and "cy has caught up and joins" in log
    records = list(job.metrics())
    assert [record["step"] for record in records] == list(range(150)) and job.status().attempts == 1
    assert records[0]["ranks"] == records[-1]["ranks"] == 4 and 3 in [record["ranks"] for record in records]


@pytest.mark.long
def test_the_samples_of_an_update_that_came_too_late_are_trained_on_again(trio):
    _, log = results(submit(trio, "late_with_updates", DTF_ROUND_PATIENCE="1"))
    assert log.count("missed the deadline") == 1
