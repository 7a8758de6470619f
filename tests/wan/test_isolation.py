"""A job without rounds pays nothing for them."""

import subprocess
import sys

import pytest

PROGRAM = """
import sys, torch, dtf
model = dtf.DistributedModel(torch.nn.Linear(2, 1))
for step in dtf.Run(torch.ones(4, 2), model, torch.optim.SGD(model.parameters()), steps=1, batch_size=2):
    for batch in step:
        step.backward(model(batch).mean())
dtf.barrier()
assert "dtf.wan" not in sys.modules
"""


@pytest.mark.slow
def test_a_job_without_rounds_never_imports_wan():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
