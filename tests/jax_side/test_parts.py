"""The collectives, int8, data sets and mistakes. The checks run inside the processes."""

import os
import subprocess
import sys

import pytest

from tests.lab.commands import dtf, script

pytestmark = pytest.mark.slow

COLLECTIVES = """
import time, jax, jax.numpy as jnp, numpy as np, pytest, dtf.jax as dj
from dtf import DtfError

rank = dj.init().rank
mine = {"a": jnp.arange(3.0) + rank, "b": [rank + 0.1, np.array([rank], np.int32)]}
total = dj.all_reduce(mine)
assert (total["a"].tolist(), total["b"][0], total["b"][1].tolist()) == ([3, 6, 9], 0.1 + 1.1 + 2.1, [3])
assert dj.all_reduce(mine, "mean")["a"].tolist() == [1, 2, 3]
assert np.isnan(dj.all_reduce(jnp.array(np.nan if rank == 1 else 1.0), "max"))
assert dj.all_gather(jnp.full((rank, 1), rank)).tolist() == [[1], [2], [2]] and dj.all_gather(rank) == [0, 1, 2]
assert dj.reduce_scatter(mine["a"]).tolist() == [3 + 3 * rank]
assert dj.all_reduce(np.array([2**40])).tolist() == [3 * 2**40]
key, number = dj.broadcast((jax.random.key(rank), rank), src=2)
assert key == jax.random.key(2) and number == 2
with pytest.raises(DtfError, match="same shapes"):
    dj.all_reduce(jnp.zeros(1 + rank))
with pytest.raises(DtfError, match="out of step"):
    dj.barrier() if rank else dj.all_reduce(1)
with pytest.raises(DtfError, match="w differs between processes"):
    dj.Run(None, {"w": np.full(2, rank)}, steps=1)
time.sleep(rank)  # The first process ends first.
print("fine")
"""

ON_FOUR_DEVICES = """
import random, jax, jax.numpy as jnp, numpy as np, pytest, dtf.jax as dj
from dtf import DtfError

mesh, rng = dj.mesh(), np.random.default_rng(0)
int8 = dj.Int8(lambda params, rows: (rows @ params).mean(), mesh)
params, step = jnp.zeros(1500), jax.jit(int8)
residual, owed = int8.init(params), 0
for _ in range(20):
    rows = (rng.normal(size=(8, 1500)) * 10.0 ** rng.integers(-2, 1, 1500)).astype("float32")
    _, grads, residual = step(params, residual, rows)
    assert 0 < abs(grads - rows.mean(0)).max() < 0.05
    owed += rows.mean(0) - np.asarray(grads)
np.testing.assert_allclose(np.asarray(residual.unsent).mean(0), owed, atol=1e-5)
program = step.lower(params, residual, rows).as_text().splitlines()
sent = [line for line in program if "all_to_all" in line or "all_gather" in line]
assert len(sent) == 4 and all("xi8>" in line or "x1xf32>" in line for line in sent)
rows[5, 700] = np.inf
_, grads, residual = step(params, residual, rows)
assert np.isnan(grads[700]) and np.isfinite(residual.unsent).all()

class Noisy:
    def __len__(self): return 8
    def __getitem__(self, index): return {"ids": [index, 1], "noise": random.random()}

def batches(mesh, **options):
    run = dj.Run(Noisy(), {}, epochs=2, batch_size=4, mesh=mesh, **options)
    return [jax.tree.map(np.asarray, step.batch) for step in run]

np.testing.assert_equal(cut := batches(mesh), batches(dj.mesh("tensor")))
assert cut[0]["ids"].shape == (4, 2) and len({noise for batch in cut for noise in batch["noise"]}) == 16
collated = batches(mesh, collate_fn=lambda samples: np.array([sample["ids"][0] for sample in samples]))
assert sorted(np.concatenate(collated[:2])) == [*range(8)]

for step in (run := dj.Run(None, {"w": jnp.zeros(2), "best": 1.5}, steps=12, directory="run", profile=True)):
    new = jax.jit(lambda state: {"w": state["w"] + 1, "best": 0.5}, donate_argnums=0)(run.state)
    step.log(w=new["w"])
    run.state = new
assert [record["w"][0] for record in run.history] == [*range(1, 13)]
assert dj.Run(None, {"w": jnp.zeros(2), "best": 1.5}, steps=12, directory="run").state["best"] == 0.5
assert [*run.directory.glob("profile/**/perfetto_trace.json.gz")]
twice = dj.Run(np.arange(12), jnp.zeros(()), epochs=1, batch_size=4)
for last in (0, 2):
    for step in twice:
        twice.state += step.batch.sum()
        if step.number == last:
            break
assert twice.state == 66
for call, error in [
    (lambda: dj.Run(None, {"w": jnp.zeros(3), "best": 0}, steps=1, directory="run"), "w has the shape"),
    (lambda: dj.Run(None, {"w": jnp.zeros(2)}, steps=1, directory="run"), "also has best"),
    (lambda: dj.Run(None, {}, steps=1, seed=1, directory="run"), "had seed 0"),
    (lambda: dj.Run(None, {"f": print}, steps=1), "cannot store"),
    (lambda: dj.Run(iter([]), {}, steps=1, batch_size=1), "not a data set"),
    (lambda: dj.Run(None, {"n": np.array(2**40)}, steps=1), "would cut int64"),
    (lambda: [*dj.Run(({"a": np.array(["x"] * 4)}, np.ones(4)), {}, steps=1, batch_size=4)], "0/a is not numbers"),
    (lambda: dj.mesh({"sharded": 3}), "do not multiply"),
    (lambda: dj.shard({"w": np.zeros(6)}, dj.mesh("tensor"), {"w": 0}), "does not divide"),
    (lambda: dj.shard({"w": np.zeros(8)}, dj.mesh("tensor"), {"typo": 0}), "No array's path"),
    (lambda: dj.load({}, "run/metrics.jsonl"), "Cannot read"),
]:
    with pytest.raises(DtfError, match=error):
        call()
"""


def test_the_collectives():
    done = dtf("launch", "-n", 3, script(COLLECTIVES))
    assert done.returncode == 0 and done.stdout.count("fine") == 3, done.stderr


def test_one_process_with_several_devices():
    env = {**os.environ, "JAX_NUM_CPU_DEVICES": "4"}
    done = subprocess.run([sys.executable, script(ON_FOUR_DEVICES)], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
