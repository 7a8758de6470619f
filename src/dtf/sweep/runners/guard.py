"""Runs a local trial's launcher: python guard.py FILE LOCK_DESCRIPTOR COMMAND...

The end of stdin tells the trial to save and stop, so that it does not outlive the sweep, even a killed one. The
launcher's exit code is written to FILE, where the next `dtf sweep` finds it.
"""

import os
import subprocess
import sys
import threading
from pathlib import Path


def main() -> None:
    """Run the command, and record its exit code."""
    _, file, lock, *command = sys.argv
    launcher = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[int(lock)])

    stopped = threading.Event()

    def stop_with_the_sweep() -> None:
        os.read(0, 1)
        stopped.set()
        launcher.terminate()

    threading.Thread(target=stop_with_the_sweep, daemon=True).start()
    code = launcher.wait()
    if code == 0 or not stopped.is_set():  # However a script takes the signal, that is no failure of its trial.
        Path(file).write_text(str(code))


if __name__ == "__main__":
    main()
