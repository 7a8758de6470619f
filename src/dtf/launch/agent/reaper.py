"""What cleans up after a supervisor that was killed."""

import subprocess
from contextlib import suppress


class Reaper:
    """A tiny process that kills the ranks if the supervisor dies, even by SIGKILL, on any POSIX system.

    It then removes `folder`.
    """

    def __init__(self, folder: str | None) -> None:
        script = 'while read -r line; do groups=$line; done; [ -z "$groups" ] || kill -s KILL -- $groups'
        # Again after a pause, as a rank may have been making a file in it.
        script += '; [ -z "$1" ] || { rm -rf -- "$1"; [ -z "$groups" ] || { sleep 1; rm -rf -- "$1"; }; }'
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", f"trap '' HUP INT TERM USR1; {script}", "sh", folder or ""],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def guard(self, groups: list[int]) -> None:
        assert self._process.stdin is not None
        with suppress(OSError):
            self._process.stdin.write(" ".join(f"-{pid}" for pid in groups).encode() + b"\n")

    def close(self) -> None:
        self._process.communicate()
