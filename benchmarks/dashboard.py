"""What logging a step costs, and how long a run of a million steps takes to open in Chromium."""

import argparse
import math
import os
import random
import sys
import tempfile
import time
from pathlib import Path

from common import spread

import dtf
from dtf.metrics import jsonl
from dtf.pool.protocol.workers import News

sys.path.insert(0, str(Path(__file__).absolute().parents[1]))
from tests.lab.browser import chart, chromium, lines, local_dashboard, sign_in
from tests.lab.pool import Talker, server

SPIKE = 25.0
#: Resolves in the frame after the loss is drawn, with the time since the last click, or else since the page's start.
WATCH = """
let began = 0;
addEventListener("click", () => (began = performance.now()), true);
window.drawn = new Promise(function look(resolve) {
  const isDrawn = document.querySelector(".js-line");
  requestAnimationFrame(() => (isDrawn ? resolve(performance.now() - began) : look(resolve)));
});
"""


def loggers(folder):
    import wandb
    from torch.utils.tensorboard import SummaryWriter

    history = dtf.History(folder / "history")
    yield "dtf.History", lambda step, values: history.log(step, **values), history.close
    writer = SummaryWriter(folder / "tensorboard")
    yield (
        "TensorBoard's SummaryWriter",
        lambda step, values: [writer.add_scalar(*item, step) for item in values.items()],
        writer.close,
    )
    run = wandb.init(dir=folder, mode="offline", settings=wandb.Settings(silent=True))
    yield "wandb.log, offline", lambda step, values: run.log(values, step), run.finish


def logging(folder, runs, steps=10_240):
    print("| A step of four numbers | Microseconds |\n| --- | --- |")
    for name, log, close in loggers(folder):
        times = []
        for first in range(0, runs * steps, steps):
            began = time.perf_counter()
            for step in range(first, first + steps):
                log(step, {"loss": 1 / (step + 1), "lr": 3e-4, "grad_norm": 7 / (step + 1), "samples": 256})
            times.append(1e6 * (time.perf_counter() - began) / steps)
        close()
        print(f"| {name} | {spread(times, 1)} |", flush=True)


def records(steps):
    rng = random.Random(0)
    for step in range(steps):
        loss = SPIKE if step == steps // 3 else 2 + 8 / math.sqrt(step + 1) + rng.gauss(0, 0.05)
        speed = {"seconds": 0.1, "samples": 256, "samples_per_second": rng.gauss(2560, 9)}
        yield {"step": step, "loss": loss, "lr": 3e-4, "grad_norm": rng.random(), **speed}


def time_opening(browser, name, enter, runs, steps):
    """`enter` leaves a page on the list that has the run."""
    by_click, by_address = [], []
    for _ in range(runs):
        with browser.new_context(viewport={"width": 1280, "height": 900}) as context:
            context.add_init_script(WATCH)
            enter(page := context.new_page())
            page.wait_for_timeout(2000)  # Someone reads the list.
            page.get_by_role("link", name="million").click()
            by_click.append(page.evaluate("drawn") / 1000)
            drawn_steps, values = lines(chart(page))[0]
            assert values[drawn_steps.index(steps // 3)] == SPIKE and drawn_steps[-1] == steps - 1
            page.wait_for_timeout(2000)
            page.reload()
            by_address.append(page.evaluate("drawn") / 1000)
    print(f"| {name} | {spread(by_click, 2)} | {spread(by_address, 2)} |", flush=True)


def opening(folder, runs, steps):
    (path := folder / "runs/million" / jsonl.NAME).parent.mkdir(parents=True)
    writer = jsonl.Writer(path)
    for record in records(steps):
        writer.write(record)
    writer.close()
    print(f"\n| Until the loss of {steps:,} steps is drawn | From the list, s | Reloading, s |\n" + "| --- " * 3 + "|")
    with chromium() as browser:
        with local_dashboard(folder / "runs") as url:
            time_opening(browser, "dtf dashboard", lambda page: page.goto(url), runs, steps)
        with server("--worker-timeout", 3600) as made:
            room = made.room()
            os.chdir(tempfile.mkdtemp(dir=folder))
            Path("train.py").touch()
            room.pool.submit("train.py", name="million")
            order, batch = (talker := Talker(room)).take(), []
            for record in records(steps):
                batch.append({"run": "run", "step": record["step"], "values": record})
                if len(batch) == 2000 or record["step"] == steps - 1:
                    talker.connection.send(
                        "POST", f"/tasks/{order.id}/news", News(number=record["step"], records=batch)
                    )
                    batch = []
            time_opening(browser, "dtf server", lambda page: sign_in(page, room.url, room.submitter), runs, steps)
    began = time.perf_counter()
    assert sum(1 for _ in jsonl.read(path)) == steps
    print(f"\nMerely to parse its {jsonl.NAME} takes {time.perf_counter() - began:.1f} s.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=["logging", "opening"], default=["logging", "opening"])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--steps", type=int, default=1_000_000)
    args = parser.parse_args()
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    with tempfile.TemporaryDirectory() as folder:
        if "logging" in args.parts:
            logging(Path(folder), args.runs)
        if "opening" in args.parts:
            opening(Path(folder), args.runs, args.steps)


if __name__ == "__main__":
    main()
