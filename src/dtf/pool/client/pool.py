"""`Pool`: the Python interface to what the pool's commands do."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from dtf.errors import UsageError
from dtf.pool.client.job import Job
from dtf.pool.client.submission import Packers, Place, Submission
from dtf.pool.connection import connect
from dtf.pool.protocol.jobs import JobInfo, Needs
from dtf.pool.protocol.workers import WorkerInfo
from dtf.pool.trees import Packer

_PAGE = 200


class Pool:
    """One room of a pool. `server` and `token` default to DTF_SERVER and DTF_TOKEN, which `.env` may set."""

    def __init__(self, server: str | None = None, token: str | None = None) -> None:
        self._connection = connect(server, token)

    def __repr__(self) -> str:
        return f"<dtf pool at {self._connection.server}>"

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()

    def submit(
        self,
        program: str | Sequence[Place] | Callable[..., Any],
        *args: Any,
        n: int | tuple[int, int] | None = 1,
        memory: int | str = 0,
        device: str | None = None,
        one_island: bool = False,
        data: Place | Sequence[Place] = (),
        name: str | None = None,
        env: Mapping[str, str] | None = None,
        run_dir: Place | None = None,
        **launch: Any,
    ) -> Job:
        """Queue a command, which is sent the working directory, or a function, which every rank calls with `args`.

        `memory` is for each of the `n` devices. With `n=(fewest, most)` a `Run` starts with the fewest and grows. With
        `n=None` the job takes every free device of one island, or of the room if no island has `memory` in all.
        With `one_island` it waits for devices that reach each other, as JAX needs.
        `launch` may hold `max_restarts`, `hang_timeout_s`, `shutdown_timeout_s` and `warm`.
        """
        submission = Submission(program, args, n, memory, device, one_island, data, name, env, run_dir, **launch)
        return self._submit(submission, defaultdict(Packer))

    def _submit(self, submission: Submission, packers: Packers, key: str | None = None) -> Job:
        self._check(submission.needs)
        return self.job(submission.submit(self._connection, packers, key).id)

    def _check(self, needs: Needs) -> None:
        """Check the token's role and the workers' Python, before anything is uploaded."""
        self.jobs(1, active=False)  # A lender's token could upload too.
        pythons = {worker.build.python for worker in self.workers() if worker.state != "lost"} if needs.python else ()
        if pythons and needs.python not in pythons:
            raise UsageError(
                f"A function runs only under the Python that sent it, {needs.python}, and the workers have "
                f"{' and '.join(sorted(pythons))}. Use one of those, or submit a script."
            )

    def job(self, job_id: str) -> Job:
        """The job with that id, which was submitted earlier."""
        return Job(self._connection, job_id)

    def jobs(self, last: int | None = 20, *, active: bool = True) -> list[JobInfo]:
        """The room's `last` jobs, or all, oldest first. With `active`, also every earlier one that has not ended."""
        jobs = list(itertools.islice(self._newest(min(last or _PAGE, _PAGE), active=False), last))
        if active and jobs and len(jobs) == last:
            jobs += self._newest(_PAGE, active=True, before=jobs[-1].id)
        return jobs[::-1]

    def workers(self) -> list[WorkerInfo]:
        """The machines that are lent to the room now, and with the `state` "lost" those lost in the last week."""
        return self._connection.ask(list[WorkerInfo], "GET", "/workers")

    def _newest(self, limit: int, *, active: bool, before: str | None = None) -> Iterator[JobInfo]:
        while True:
            page = self._connection.ask(list[JobInfo], "GET", "/jobs", active=active, before=before, limit=limit)
            yield from page
            if len(page) < limit:
                return
            before = page[-1].id


class JobSeries(Pool):
    """A pool to which many jobs with much the same files are sent. It reads a file again only if that has changed."""

    def __init__(self, server: str | None, token: str | None) -> None:
        super().__init__(server, token)
        self.server, self._connection = self._connection.server, self._connection.patient()
        self._packers: Packers = defaultdict(Packer)

    def submit_once(self, submission: Submission, key: str) -> Job:
        """Queue a job, unless this token has queued one with that `key`. Returns the job in either case."""
        return self._submit(submission, self._packers, key)
