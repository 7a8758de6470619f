"""An MLP with dropout in float64, where torch cannot be imported. Its argument is JSON."""

import atexit
import json
import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

sys.modules["torch"] = None

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
import optax  # noqa: E402

import dtf.jax  # noqa: E402
from dtf.checkpoint.shares import plan  # noqa: E402

jax.config.update("jax_enable_x64", True)
plan.SMALLEST_PART_BYTES = 256  # So that replicas divide even this state among them.
asked = json.loads(sys.argv[1])
if asked.get("lingers") and os.environ["RANK"] == "1":
    atexit.register(time.sleep, 2)
world, mesh = dtf.jax.init(), dtf.jax.mesh(asked.get("layout", "data"))
rng, optimizer = (
    np.random.default_rng(0),
    optax.adamw(lambda count: 0.02 - 0.001 * jnp.minimum(count, 10).astype(float)),
)
data = {"x": rng.normal(size=(51, 32)), "y": rng.integers(4, size=51)}  # An epoch ends with three samples.
params = {"first": rng.normal(size=(32, 64)) / 6, "bias": np.zeros(64), "last": rng.normal(size=(64, 4)) / 8}


def loss_of(params, batch, key):
    hidden = jnp.tanh(batch["x"] @ params["first"] + params["bias"])
    hidden *= jax.random.bernoulli(key, 1.0 - asked.get("dropout", 0), hidden.shape)
    return optax.softmax_cross_entropy_with_integer_labels(hidden @ params["last"], batch["y"]).mean()


int8 = dtf.jax.Int8(loss_of, mesh) if asked.get("int8") else None
extras = {"key": jax.random.key(3), "half": jnp.array([-0.0, 1.5], jnp.bfloat16)}
state = dtf.jax.shard(
    {"params": params, "adam": optimizer.init(params), **extras}, mesh, {"first": 1, "bias": 0, "last": 0}
)
state["residual"] = int8 and int8.init(params)
options = {"shuffle": asked.get("shuffle", True), "directory": asked["run"], "checkpoint_every": 3}
run = dtf.jax.Run(data, state, epochs=3, batch_size=asked.get("batch_size", 16), **options)


@partial(jax.jit, donate_argnums=0, out_shardings=None if asked.get("careless") else (run.shardings, None))
def update(state, batch, key):
    if int8:
        loss, grads, residual = int8(state["params"], state["residual"], batch, key)
    else:
        (loss, grads), residual = jax.value_and_grad(loss_of)(state["params"], batch, key), None
    changes, adam = optimizer.update(grads, state["adam"], state["params"])
    params, key = optax.apply_updates(state["params"], changes), jax.random.split(state["key"])[0]
    return {**state, "params": params, "adam": adam, "key": key, "residual": residual}, loss


for step in run:
    if asked.get("first_exits") and world.rank == 0 and step.number == 2:
        sys.exit(7)
    run.state, loss = update(run.state, step.batch, step.key)
    step.log(loss=loss, count=run.state["adam"][0].count, first=jax.jit(lambda x: x[0, 0])(step.batch["x"]))
    fault, marker = asked.get("faults", {}).get(str(step.number)), Path(f"fault-{step.number}")
    if fault and world.rank == world.size - 1 and not marker.exists():
        marker.touch()
        if fault == "raise":
            raise ValueError("the cause")
        sys.exit(7) if fault == "exit" else os.kill(os.getpid(), signal.Signals[fault])

dtf.jax.save(run.state, f"{asked['run']}.safetensors")
again = dtf.jax.load(run.state, f"{asked['run']}.safetensors")
assert all(map(lambda a, b: (a == b).all() and a.sharding == b.sharding, *map(jax.tree.leaves, (again, run.state))))
mean = run.evaluate(data, lambda batch: jax.jit(jnp.mean)(batch["x"]))
assert abs(mean - data["x"].mean()) < 1e-12
print(f"rank {world.rank} on {os.uname().nodename} holds {run.state['params']['first'].addressable_data(0).shape}")
