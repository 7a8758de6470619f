"""The program that copies metrics.jsonl to one tracker. A new tracker is a class here and a name in `trackers.KINDS`.

The rank ends the program with one byte on stdin, which is "0" if the run succeeded. If the program fails, it prints why
on stdout.
"""

import fcntl
import json
import os
import secrets
import select
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from dtf import renames
from dtf.metrics import jsonl
from dtf.metrics.columns import flatten
from dtf.record import reader

_EVERY_S = 1.0
_VERSION = 1


class _WandB:
    """Sends records to Weights & Biases."""

    def __init__(self, directory: Path, run_id: str, unsent: int, first_step: int) -> None:
        import wandb

        # The output and the command of this process are not the job's.
        settings = wandb.Settings(console="off", quiet=True, x_disable_meta=True)
        directory = renames.locate(directory)
        os.environ.setdefault("WANDB_NAME", directory.name)
        os.environ.setdefault("WANDB_PROJECT", "dtf")
        setup = reader.read(directory).setup
        config = {**setup.get("settings", {}), **setup.get("config", {})}
        self._run = wandb.init(id=run_id, resume="allow", dir=directory, config=config, settings=settings)
        #: W&B cannot take a step back, so one that is taken again keeps its first values.
        self.next_step: int = unsent if self._run.offline else self._run.step

    def add(self, step: int, numbers: dict[str, float]) -> None:
        self._run.log(numbers, step=step, commit=True)

    def flush(self) -> None:
        pass

    def close(self, code: int) -> None:
        self._run.finish(exit_code=code)


class _TensorBoard:
    """Writes records as TensorBoard's event files."""

    def __init__(self, directory: Path, run_id: str, unsent: int, first_step: int) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        time.sleep(-time.time() % 1 if unsent else 0)  # Its reader orders files by names that count in seconds.
        self._event = event_pb2.Event
        self._writer = EventFileWriter(str(renames.pinned(directory / "tensorboard")), 1000)
        self.next_step = min(unsent, first_step)
        # Makes its reader drop the steps that are taken again.
        restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._writer.add_event(self._event(wall_time=time.time(), step=self.next_step, session_log=restart))

    def add(self, step: int, numbers: dict[str, float]) -> None:
        event = self._event(wall_time=time.time(), step=step)
        for name, number in numbers.items():
            event.summary.value.add(tag=name, simple_value=number)
        self._writer.add_event(event)

    def flush(self) -> None:
        self._writer.flush()

    def close(self, code: int) -> None:
        self._writer.close()


_TRACKERS: dict[str, type[_WandB | _TensorBoard]] = {"wandb": _WandB, "tensorboard": _TensorBoard}


def _follow(kind: str, directory: Path, first_step: int) -> None:
    """Sends each new record to the tracker, until the rank says that the run is over, or dies."""
    parent, path = os.getppid(), renames.pinned(directory / kind / "mirror.jsonl")
    path.parent.mkdir(exist_ok=True)
    with (path.parent / ".lock").open("ab") as lock:
        with suppress(OSError):  # The mirror of a rank that was killed may still be finishing.
            fcntl.lockf(lock, fcntl.LOCK_EX)
        run_id = os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6)
        state: dict[str, Any] = {"version": _VERSION, "id": run_id, "step": 0}  # The first that is still to be sent.
        state = [state, *jsonl.read(path)][-1]
        _store(path, state)
        tracker = _TRACKERS[kind](directory, state["id"], state["step"], first_step)
        offset, outcome = 0, None
        while True:
            before = state["step"]
            for record, line, end in jsonl.scan(renames.pinned(directory / jsonl.NAME), offset):
                if line.endswith(jsonl.DRAFT_END) and record["step"] >= first_step and outcome is None:
                    break  # The rank will write this step again, perhaps with more values.
                offset = end
                if record["step"] >= tracker.next_step:
                    tracker.add(record["step"], _numbers(record))
                    state["step"] = record["step"] + 1
            if state["step"] != before:
                tracker.flush()
                _store(path, state)
            if outcome is not None:
                return tracker.close(int(outcome != b"0"))
            if select.select([0], [], [], _EVERY_S)[0]:
                outcome = os.read(0, 1)
            elif os.getppid() != parent:
                outcome = b""


def _numbers(record: dict[str, Any]) -> dict[str, float]:
    return {
        name: float("nan") if value is None else value
        for name, value in flatten(record)
        if isinstance(value, int | float | None) and name != "step" and not name.startswith("_")
    }


def _store(path: Path, state: dict[str, Any]) -> None:
    """Appends the state: a pool's worker can upload a file that only grows at any moment, and others only at rest."""
    with path.open("a") as file:
        print(json.dumps(state), file=file)


def main() -> None:
    """Runs the mirror, with the arguments that `trackers._start` gives it."""
    kind, directory, descriptor, first_step = sys.argv[1:]
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):  # The rank says when it has saved.
        signal.signal(number, signal.SIG_IGN)
    renames.follow(Path(directory), Path("/dev/fd", descriptor))
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        _follow(kind, Path(directory), int(first_step))
    except Exception as error:
        is_missing = isinstance(error, ModuleNotFoundError) and error.name == kind
        reason = f"it is not installed (pip install {kind})" if is_missing else repr(error)[:500]
        print(reason, file=answers, flush=True)
        sys.exit(1)
