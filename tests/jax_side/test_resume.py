"""What a resume does when the script has changed. The checks run inside the process."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab.commands import script

pytestmark = pytest.mark.slow

CHANGES = """
import dataclasses, jax, jax.numpy as jnp, numpy as np, optax, pytest, dtf.jax as dj
from dtf import DtfError

DATA = np.arange(1, 9, dtype="float32")
sgd = optax.inject_hyperparams(optax.sgd)

@jax.jit
def update(state):
    changes, own = sgd(0.0).update(state["w"] * state["scale"], state["sgd"])
    return {**state, "w": optax.apply_updates(state["w"], changes), "sgd": own}

def train(directory, steps, lr=0.5, scale=1.0, first=1.0, data=DATA, **options):
    state = {"w": jnp.array(first), "sgd": sgd(lr).init(jnp.array(first)), "scale": scale}
    for _ in (run := dj.Run(data, state, steps=steps, batch_size=2, directory=directory, **options)):
        run.state = update(run.state)
    return float(run.state["w"])

assert train("a", 2) == train("a", 2) == 0.5**2
with pytest.raises(DtfError, match="no step left.*learning_rate 0.5 .now 0.25"):
    train("a", 2, lr=0.25)
assert train("a", 4, lr=0.25, first=7.0) == 0.5**2 * 0.75**2
assert train("a", 5, lr=0.25, scale=2.0) == 0.5**2 * 0.75**2 * 0.5
with pytest.raises(DtfError, match="other data"):
    train("a", 6, data=-DATA)
train("a", 6, data=-DATA, allow_changes=True)

def counted(directory, steps, dtype, change):
    for _ in (run := dj.Run(None, jnp.zeros(2, dtype), steps=steps, directory=directory)):
        run.state = change(run.state) + 1
    return run.state.dtype, float(run.state[0])

counted("b", 1, "float32", jnp.asarray)
assert counted("b", 2, "bfloat16", jnp.asarray) == (jnp.bfloat16, 2)
counted("c", 1, "float16", lambda state: state.astype("float32"))
assert counted("c", 2, "float16", jnp.asarray) == (jnp.float32, 2)

def seldom_assigned(directory, every, last):
    run = dj.Run(None, jnp.zeros(()), steps=9, directory=directory, checkpoint_every=2)
    own = run.state
    for step in run:
        if step.number == last:
            break
        own += 1
        if (step.number + 1) % every == 0:
            run.state = own
    return own

for every in (3, 99):
    seldom_assigned(f"d{every}", every, 5)
    assert seldom_assigned(f"d{every}", every, None) == seldom_assigned(f"d{every}", every, None) == 9

@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Phased:
    w: jax.Array
    is_frozen: bool = dataclasses.field(metadata={"static": True})

for step in (run := dj.Run(None, Phased(jnp.zeros(2), True), steps=3, directory="e")):
    run.state = Phased(run.state.w + 1, step.number < 1)
with pytest.raises(DtfError, match="changed the structure"):
    dj.Run(None, Phased(jnp.zeros(2), True), steps=4, directory="e")
assert dj.Run(None, Phased(jnp.zeros(2), False), steps=4, directory="e").state.w[0] == 3
"""

TRIAL = """
import dtf.jax

for _ in (run := dtf.jax.Run(None, 0, steps=2, directory="run")):
    run.state += 1
"""


def python(*words):
    return subprocess.run([sys.executable, *words], capture_output=True, text=True)


def test_settings_data_and_structure():
    done = python(script(CHANGES))
    assert done.returncode == 0 and "learning_rate 0.5 (now 0.25)" in done.stderr, done.stderr


@pytest.mark.long
def test_another_script_or_trial_does_not_get_the_result():
    assert python(first := script(TRIAL), "--lr=1").returncode == 0
    assert "other command-line arguments (--lr)" in python(first, "--lr=2").stderr
    Path("other.py").write_text(f"{TRIAL}\nprint(run.state)")
    assert "was started by" in python("other.py", "--lr=1").stderr
