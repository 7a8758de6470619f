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
from dtf.launch.job import Job
from dtf.launch.rendezvous.secret import RANK_SECRET
from dtf.rpc import control
from dtf.rpc.listener import Endpoint, Listener

COMMAND = (sys.executable, "-m", "dtf.doctor.survey")
#: Each host then prints the findings, for a doctor of its own.
EVERY_HOST = "--every-host"
_PREFIX = "dtf-findings "


def examine_host() -> tuple[Facts, list[Finding]]:
    """Runs every check on this host."""
    env = os.environ
    facts = gather_facts(env)
    checks = [*check_compute(facts, env), *check_mpi(env), check_scheduler(env), *check_machine(env), check_wandb(env)]
    return facts, checks


def examine_job(job: Job) -> list[Finding]:
    """Runs a job of `COMMAND`, and returns all hosts' findings; if it fails, this host's findings and the reason."""
    output = io.StringIO()
    if job.remote_backend is None:
        job = job.with_arguments(EVERY_HOST)
    try:
        with redirect_stdout(output):
            outcome = job.run()
        if outcome.signal:
            raise KeyboardInterrupt
        for line in output.getvalue().splitlines():
            if line.startswith(_PREFIX):
                return list(map(_parse_finding, json.loads(line.removeprefix(_PREFIX))))
        cause = f"{outcome.failure.summary}: {outcome.failure.error.strip()}" if outcome.failure else "No host reported"
        raise DtfError(f"{cause.rstrip('.')}. Run `dtf doctor --launcher local` on that host.")
    except DtfError as problem:
        message, _, fix = str(problem).rpartition(". ")  # dtf's errors end with what to do.
        again = f"{fix} Then run this again: only {socket.gethostname()} has been examined."
        return [*examine_host()[1], error("hosts", f"{message}." if message else fix, again)]


def _parse_finding(fields: dict[str, Any]) -> Finding:
    return Finding(**{**fields, "hosts": tuple(fields["hosts"])})


def _conclude(reports: list[Report]) -> list[dict[str, Any]]:
    own = merge((report["host"], _parse_finding(fields)) for report in reports for fields in report["findings"])
    return [asdict(finding) for finding in (*own, *(compare(reports) if len(reports) > 1 else ()))]


def main() -> None:
    """On each host of a job: tests the links, examines the host, and has the first host combine the reports."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    secret = os.environ[RANK_SECRET]
    endpoint = Endpoint([os.environ["MASTER_ADDR"]], [int(os.environ["MASTER_PORT"])], secret)
    if rank == 0:
        with closing(Listener(endpoint.addresses, endpoint.ports, endpoint.secret)) as listener:
            control.host(listener, size, 600)
    else:
        control.join(endpoint, rank, size, 600)
    links = measure_links(control.current())  # First, while the hosts are idle.
    facts, findings = examine_host()
    report = Report(host=socket.gethostname(), facts=facts, findings=list(map(asdict, findings)), links=links)
    conclusion = control.current().gather_and_broadcast("the hosts' reports", report, _conclude)
    if rank == 0 or EVERY_HOST in sys.argv:
        print(_PREFIX + json.dumps(conclusion))


if __name__ == "__main__":
    try:
        main()
    except DtfError as failure:
        sys.exit(str(failure))
