import subprocess
import sys

import pytest

import dtf
from tests.lab.ranks import run_ranks


def speak():
    dtf.get_logger("quiet").info("100%s", "%")
    dtf.get_logger("quiet").error("bad")
    dtf.get_logger("loud", all_ranks=True).info("all")


def test_rank_0_speaks_unless_asked():
    assert [end.stderr.splitlines() for end in run_ranks(2, speak)] == [
        ["quiet: 100%", "quiet error: bad", "loud (rank 0): all"],
        ["quiet (rank 1) error: bad", "loud (rank 1): all"],
    ]
    assert "quiet (rank 1): 100%" in run_ranks(2, speak, env={"DTF_LOG_RANKS": "all"})[1].stderr


@pytest.mark.parametrize("no_colour", ["", "1"])
def test_no_color(no_colour):
    (end,) = run_ranks(1, speak, env={"DTF_TERMINAL": "80", "TERM": "xterm", "NO_COLOR": no_colour})
    assert ("\x1b[" in end.stderr) == (not no_colour)


def test_the_torch_free_names_load_no_torch():
    code = "import sys, dtf, dtf.cli.main; dtf.spawn, dtf.History, dtf.get_logger; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    assert all(getattr(dtf, name).__name__ == name for name in dtf.__all__)
