"""What can still befall a run once its last step is taken."""

import os
import socket
import subprocess
from pathlib import Path

import pytest
import torch

import dtf
from tests.lab.commands import DTF, script
from tests.lab.hosts import require
from tests.lab.ranks import on_ranks

pytestmark = pytest.mark.slow


def stop_after_three_steps():
    model, taken = torch.nn.Linear(1, 1), []
    run = dtf.Run(None, model, torch.optim.SGD(model.parameters()), steps=20, directory="run")
    for step in run:
        taken.append(step.number)
        if len(taken) == 3 and dtf.init().rank == 1:
            run.stop()
    return taken


@pytest.mark.parametrize(
    ("job", "count"), [("DTF_LAUNCHED_AT", "TORCHELASTIC_RESTART_COUNT"), ("SLURM_JOB_ID", "SLURM_RESTART_COUNT")]
)
def test_a_stop_holds_when_the_same_job_starts_again_and_not_for_the_next(job, count):
    starts = [("1", "0"), ("1", "1"), ("2", "1")]
    taken = [on_ranks(2, stop_after_three_steps, env={job: name, count: start})[0] for name, start in starts]
    assert taken == [[0, 1, 2], [], [3, 4, 5]]


def test_a_finished_run_waits_for_room_and_a_full_disk_is_no_reason_to_restart():
    require("unshare")
    if os.geteuid():
        pytest.skip("needs root, to mount a small disk")
    Path("disk").mkdir()
    program = script("""
        import os, torch, dtf
        def fill():
            os.system("cat /dev/zero > disk/filler 2>/dev/null") if dtf.init().rank == 0 else None
            dtf.barrier()
        def free_on_request(record):
            os.remove("disk/filler") if "Free some space within" in record.getMessage() else None
            return True
        if dtf.init().rank == 0:
            dtf.get_logger().addFilter(free_on_request)
        model = torch.nn.Linear(100, 100)
        for step in dtf.Run(None, model, torch.optim.SGD(model.parameters()), steps=1, directory="disk/run"):
            fill()
        print(os.listdir("disk/run/checkpoints"))
        fill()
        dtf.save(model, "disk/model.safetensors")
    """)
    mounted = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=1m small disk && "$@"', "sh"]
    done = subprocess.run([*mounted, *DTF, "launch", "-n", "2", program], capture_output=True, text=True, timeout=180)
    assert done.returncode == 1 and done.stdout.count("step-00000001") == 2, done.stderr
    assert f"model.safetensors, on {socket.gethostname()}" in done.stderr and "Starting again" not in done.stderr
