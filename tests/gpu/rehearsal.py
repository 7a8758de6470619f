"""On the stand-in GPU every value is zero, so a check runs only as far as its first comparison."""

import os
import time
import traceback
from pathlib import Path

IS_REHEARSAL = "STANDIN_GPU" in os.environ
_COMPARING = (str(Path(__file__).parents[1]), f"{os.sep}torch{os.sep}testing{os.sep}")


def is_excused(error):
    """Whether `error` is a test's own comparison that failed on the stand-in. An assertion inside a library is not."""
    if not IS_REHEARSAL or not isinstance(error, AssertionError):
        return False
    return any(part in traceback.extract_tb(error.__traceback__)[-1].filename for part in _COMPARING)


def stall_collectives():
    """The stand-in's collectives end at once, even if a rank never joins them. From now on they do not."""
    if IS_REHEARSAL:
        from tests.standin_gpu.counts import variable

        time.sleep(0.5)  # Torch's watchdog notes the end of earlier ones every 0.1 s.
        variable("is_stuck").value = 1
