"""The choice of a codec, and the bytes on a real link."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

from dtf.compress.autotune import Timing, decide
from tests.lab.commands import script
from tests.lab.hosts import hosts


def timings(link_s, coding_s):
    """For a link that needs `link_s` for exact gradients, and a device that needs `coding_s` for int8."""
    return {"bf16": Timing(link_s / 2 + coding_s / 3, coding_s / 3), "int8": Timing(link_s / 4 + coding_s, coding_s)}


@pytest.mark.parametrize(
    ("link_s", "coding_s", "exposed", "expected"),
    [
        (5.0, 0.01, 0.05, "int8"),
        (0.1, 0.001, 1.0, "int8"),
        (0.1, 0.03, 1.0, "bf16"),
        (0.1, 0.2, 1.0, None),
        (0.1, 0.03, 0.01, None),
        (0.004, 0.0, 1.0, None),
    ],
)
def test_decisions(link_s, coding_s, exposed, expected):
    assert decide(link_s, timings(link_s, coding_s), exposed) == expected


def test_no_choice_slows_any_step_by_more_than_2_percent():
    def step_s(compute_s, link_s, coding_s, exposed):
        """The backward pass is two thirds of the computing."""
        return compute_s / 3 + max(2 / 3 * compute_s, (1 - exposed) * link_s) + exposed * link_s + coding_s

    draw, chosen = random.Random(0), set()
    for _ in range(5000):
        compute_s, link_s, coding_s = (10 ** draw.uniform(-3, 1) for _ in range(3))
        exposed, found = 10 ** draw.uniform(-2, 0), timings(link_s, coding_s)
        chosen.add(name := decide(link_s, found, exposed))
        exchange_s, coding_s = found.get(name, (link_s, 0))
        with_it = step_s(compute_s, exchange_s - coding_s, coding_s, exposed)
        assert with_it <= 1.02 * step_s(compute_s, link_s, 0, exposed)
    assert chosen == {None, "bf16", "int8"}


@pytest.mark.long
def test_two_machines_with_two_ranks_each_on_a_slow_link():
    program = script("""
        import json, pathlib, torch, dtf

        def sent():
            dtf.barrier()
            return int(pathlib.Path("/sys/class/net/wire0/statistics/tx_bytes").read_text())

        world, found = dtf.init(), {}
        for codec in (True, "sparse"):
            model = dtf.DistributedModel(torch.nn.Linear(1024, 1024, bias=False), gradient_compression=codec)
            optimizer = torch.optim.AdamW(model.parameters())
            before = sent()
            for step in dtf.Run(None, model, optimizer, steps=9, directory=str(codec)):
                step.backward(model(torch.randn(4, 1024)).square().mean())
                optimizer.step()
                optimizer.zero_grad()
                if step.number == 3:
                    break
            found[str(model.gradient_compression)] = (sent() - before) / 4
            assert len(set(dtf.all_gather(model.weight.double().sum().item()))) == 1
        pathlib.Path(f"{world.rank}.json").write_text(json.dumps(found))
    """)
    with hosts("alpha", "beta") as pair:
        launches = []
        for number, host in enumerate(pair):
            host.shape(mbit=10)  # So slow that int8 is worth its coding even on busy cores.
            flags = f"--nnodes 2 --node-rank {number} --nproc-per-node 2 --master-addr alpha --master-port 29500"
            words = [*host.prefix(), sys.executable, "-m", "dtf", "launch", *flags.split(), program]
            launches.append(subprocess.Popen(words, stderr=subprocess.PIPE, text=True))
        errors = [launch.communicate(timeout=240)[1] for launch in launches]
    assert [launch.returncode for launch in launches] == [0, 0], errors
    assert "as int8 between 2 machines" in errors[0]
    for rank in (0, 3):
        found = json.loads(Path(f"{rank}.json").read_text())
        assert 512 * 2064 < found["int8"] < 1.15 * 512 * 2064
        assert 256 * 78 < found["sparse"] < 2 * 256 * 78
