import pytest

import dtf
from dtf.benchmarks import models
from tests.lab import simulated
from tests.lab.models import metrics
from tests.lab.ranks import alone, on_ranks
from tests.lab.soak import soak


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_a_hundred_thousand_steps_leak_nothing():
    for seen in on_ranks(2, soak, "run", 100_000, (10_000, 100_000), timeout_s=1700):
        (_, early_bytes, early_files), (_, late_bytes, late_files) = seen.values()
        # One small object for each step would be 5 MB.
        assert late_bytes - early_bytes < 3e6 and late_files == early_files
    assert [record["step"] for record in metrics("run")] == list(range(100_000))


@pytest.mark.long
def test_llama_7b_on_64_ranks_fits_in_80_gb():
    report = alone(simulated.train, models.llama_7b, 64, dtf.Sharded(64, mixed_precision=True), 2, timeout_s=500)
    assert report.parameters == 6_738_415_616
    assert report.resting == pytest.approx(12 * report.parameters / 64, rel=0.02)  # Weights and two moments.
    assert report.building < 4e9 and 10e9 < report.training < 0.9 * 80e9
