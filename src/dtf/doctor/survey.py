"""Examining this host, or all hosts of a job: `python -m dtf.doctor.survey` then runs once on each."""

import io
import json
import os
import socket
import sys
from contextlib import closing, redirect_stdout
from dataclasses import asdict
from typing import Any

from dtf.doctor.compare import Report, compare
from dtf.doctor.compute import Facts, check_compute, gather_facts
from dtf.doctor.findings import Finding, error, merge
from dtf.doctor.links import measure_links
from dtf.doctor.machine import check_machine
from dtf.doctor.services import check_mpi, check_scheduler, check_wandb
from dtf.errors import DtfError
from dtf.launch.boards import with_secret
from dtf.launch.job import Job
from dtf.link import control
from dtf.link.door import Door, Invitation

COMMAND = (sys.executable, "-m", "dtf.doctor.survey")
#: Each host then prints the findings, for a doctor of its own.
EVERY_HOST = "--every-host"
_MARK = "dtf-findings "


def examine_host() -> tuple[Facts, list[Finding]]:
    env = os.environ
    facts = gather_facts(env)
    checks = [*check_compute(facts, env), *check_mpi(env), check_scheduler(env), *check_machine(env), check_wandb(env)]
    return facts, checks


def examine_job(job: Job) -> list[Finding]:
    """`job` runs COMMAND. If it cannot, the findings are this host's, and the reason."""
    output = io.StringIO()
    if job.starter is None:
        job = job.with_arguments(EVERY_HOST)
    try:
        with redirect_stdout(output):
            outcome = job.run()
        if outcome.signal:
            raise KeyboardInterrupt
        for line in output.getvalue().splitlines():
            if line.startswith(_MARK):
                return [Finding(**{**it, "hosts": tuple(it["hosts"])}) for it in json.loads(line.removeprefix(_MARK))]
        cause = f"{outcome.failure.summary}: {outcome.failure.error.strip()}" if outcome.failure else "No host reported"
        raise DtfError(f"{cause.rstrip('.')}. Run `dtf doctor --launcher local` on that host.")
    except DtfError as problem:
        message, _, fix = str(problem).rpartition(". ")  # dtf's errors end with what to do.
        again = f"{fix} Then run this again: only {socket.gethostname()} has been examined."
        return [*examine_host()[1], error("hosts", f"{message}." if message else fix, again)]


def _conclude(reports: list[Report]) -> list[dict[str, Any]]:
    own = merge((report["host"], Finding(**{**it, "hosts": ()})) for report in reports for it in report["findings"])
    return [asdict(finding) for finding in (*own, *(compare(reports) if len(reports) > 1 else ()))]


def main() -> None:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    secret = with_secret(os.environ["TORCHELASTIC_RUN_ID"])
    place = Invitation([os.environ["MASTER_ADDR"]], [int(os.environ["MASTER_PORT"])], secret)
    if rank == 0:
        with closing(Door(place.addresses, place.ports, place.secret)) as door:
            control.host(door, size, 600)
    else:
        control.join(place, rank, size, 600)
    links = measure_links(control.current())  # First, while the hosts are idle.
    facts, findings = examine_host()
    report = {"host": socket.gethostname(), "facts": facts, "findings": list(map(asdict, findings)), "links": links}
    conclusion = control.current().meet("the hosts' reports", report, _conclude)
    if rank == 0 or EVERY_HOST in sys.argv:
        print(_MARK + json.dumps(conclusion))


if __name__ == "__main__":
    try:
        main()
    except DtfError as failure:
        sys.exit(str(failure))
