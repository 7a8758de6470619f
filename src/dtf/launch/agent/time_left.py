"""Asking Slurm or PBS, from a background thread, how much time the job has left."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from dtf.launch.event_queue import EventQueue

#: The scheduler is asked again from time to time, as an administrator may change the limit, or suspend the job.
_ASK_EVERY_S = (30, 600)


@contextmanager
def watching_time_limit(scheduler_name: str, job_id: str, env: Mapping[str, str], events: EventQueue) -> Iterator[None]:
    """Inside the block, put what the scheduler says about the job's remaining time into `events`."""
    from dtf.launch.batch.schedulers import SCHEDULERS  # Most launches are no batch jobs.

    scheduler, stopped = SCHEDULERS[scheduler_name](env), threading.Event()
    shortest_s, longest_s = _ASK_EVERY_S

    def watch() -> None:
        while True:
            pause_s: float = longest_s
            if times := scheduler.time_left(job_id):
                events.put({"kind": "time_left", "left_s": times[0], "limit_s": times[1]})
                pause_s = min(max(times[0] / 4, shortest_s), longest_s)
            if stopped.wait(pause_s):
                return

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        stopped.set()
