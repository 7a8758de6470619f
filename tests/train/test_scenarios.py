"""Any script, under any layout and after any break, ends with one process's model or is refused at its start."""

import math
from pathlib import Path

import pytest

from tests.lab import scenarios
from tests.lab.marks import long
from tests.lab.models import assert_same
from tests.lab.ranks import alone, run_ranks


def may_be_refused(scenario, layout):
    """The limits that the manual states."""
    splits_blocks = bool(layout.keys() & {"pipeline", "context"})
    return any(
        [
            scenario.optimizer == "lbfgs" and layout.keys() & {"sharded", "tensor", "pipeline"},
            scenario.optimizer == "orthogonal" and "tensor" in layout,
            scenario.embedding == "max_norm" and "sharded" in layout,
            scenario.loss == "auxiliary" and splits_blocks,
            scenario.skipped is not None and splits_blocks,
            scenario.checkpointing and "pipeline" in layout,
        ]
    )


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 20)), *long(*range(20, 300))]
)
def test_a_drawn_script(seed):
    scenario = scenarios.draw(seed)
    print(scenario)
    for layout, end in scenario.launches:
        Path("stepped").unlink(missing_ok=True)
        ranks = run_ranks(math.prod(layout.values()), scenarios.with_dtf, scenario, layout, end, timeout_s=90)
        if errors := [rank.error for rank in ranks if rank.code]:
            assert may_be_refused(scenario, layout), "\n".join(rank.stderr for rank in ranks)
            assert any(str(error).startswith("UsageError") for error in errors), errors
            # That a block can be skipped shows only in a step that skips it.
            assert not Path("stepped").exists() or scenario.skipped is not None, errors
            return
    assert_same([rank.value for rank in ranks], alone(scenarios.plainly, scenario), 1e-8)
