"""Scripts for trials, and what tests ask of a sweep."""

import json
from pathlib import Path

from tests.lab.commands import script

#: It needs neither torch nor dtf. It notes each start, and waits while there is a file hold-X.
_PLAIN = """
    import json, os, pathlib, sys, time
    x, home = sys.argv[1], pathlib.Path({home!r})
    with open(home / "starts" if home.exists() else os.devnull, "a") as file:
        file.write(json.dumps([x, os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES")]) + "\\n")
    while os.path.lexists(home / f"hold-{{len(x)}}"):
        time.sleep(0.02)
    pathlib.Path("model.safetensors").write_text(x + pathlib.Path("data/input.txt").read_text())
    loss = None if x == "nan" else 1 / (len(x) - 5) ** 2
    run = pathlib.Path(os.environ["DTF_RUN_DIR"])
    run.mkdir(parents=True, exist_ok=True)
    (run / "metrics.jsonl").write_text(json.dumps({{"step": 0, "loss": loss, "accuracy": loss}}) + "\\n")
"""
_TRAINING = """
    import math, sys, torch, dtf
    lr, directory = float(sys.argv[1]), (sys.argv[2:] or [None])[0]
    dtf.init(seed=0)
    data = torch.randn(50, 4, generator=torch.Generator().manual_seed(int(open("data/input.txt").read())))
    layers = torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1)
    model = dtf.DistributedModel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)
    for step in dtf.Run(data, model, optimizer, scheduler, steps=30, batch_size=8, directory=directory):
        step.forward_backward(lambda output, _: (output - 3).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    dtf.save(model, "model.safetensors")
"""
_JAX_TRAINING = """
    import sys, jax, numpy as np, dtf.jax
    dtf.jax.init()
    x = np.random.default_rng(0).normal(size=(50, 4)).astype("float32")
    run = dtf.jax.Run((x, x[:, 0]), {"w": np.zeros(4, "float32")}, steps=30, batch_size=8)
    gradient = jax.jit(jax.value_and_grad(lambda w, batch: ((batch[0] @ w - batch[1]) ** 2).mean()))
    for step in run:
        loss, change = gradient(run.state["w"], step.batch)
        run.state = {"w": run.state["w"] - float(sys.argv[1]) * change}
        step.log(loss=loss)
    dtf.jax.save(run.state, "model.safetensors")
"""
#: Under `plain`, these rank in this order. The last two fail.
VALUES = ["a b;$(id)'\"`x`{x}", "1e-3,0007", "-n", "nan", "crash"]
PARAM = "x=" + ",".join(value.replace(",", "\\,") for value in reversed(VALUES))


def _with_input(text):
    Path("data").mkdir(exist_ok=True)
    Path("data/input.txt").write_text("7")
    return script(text, "train.py")


def plain():
    return ["python", _with_input(_PLAIN.format(home=str(Path.cwd()))), "{x}"]


def training():
    return ["python", _with_input(_TRAINING), "{lr}"]


def jax_training():
    return ["python", _with_input(_JAX_TRAINING), "{lr}"]


def starts():
    return [json.loads(line) for line in Path("starts").read_text().splitlines()] if Path("starts").exists() else []


def stored():
    """The trials in the one sweep.json."""
    return [trial for path in Path().glob("runs/*/sweep.json") for trial in json.loads(path.read_text())["trials"]]


def ranking(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def assert_plain_ranking(done):
    trials = ranking(done)
    assert [trial["params"]["x"] for trial in trials[:3]] == VALUES[:3], done.stderr
    assert [trial["state"] for trial in trials] == ["done"] * 3 + ["failed"] * 2
    assert [trial["value"] for trial in trials] == [1 / 144, 1 / 16, 1 / 9, None, None]
    assert "ZeroDivisionError" in trials[3]["reason"] and "finite" in trials[4]["reason"]
    for trial in trials:
        assert Path(trial["directory"], "work/model.safetensors").read_text() == trial["params"]["x"] + "7"
    assert not Path("model.safetensors").exists()
