"""`dtf doctor`, which runs the checks of `dtf.doctor` and prints their findings."""

import json
import sys
from typing import TYPE_CHECKING, Any

import click

from dtf.cli.common import Command
from dtf.cli.hosts import host_options, make_job

if TYPE_CHECKING:
    from dtf.doctor.findings import Finding

_COLOURS = {"ok": "green", "warning": "yellow", "error": "red"}


@click.command(cls=Command)
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
@host_options
def doctor(as_json: bool, **flags: Any) -> None:
    """Find what stands in the way of training, and how to fix it.

    In a Slurm or PBS job, or with hosts named, it examines every host, compares them and tests their links.
    It exits with 1 if it finds an error.
    """
    from dataclasses import asdict

    from dtf.doctor.survey import COMMAND, examine_host, examine_job
    from dtf.launch.plan import LaunchPlan

    timeout_s = 600 if flags["rendezvous"] or flags["master_addr"] else 45
    plan = LaunchPlan(COMMAND, "doctor", per_node=1, bind=False, keeps_logs=False, join_timeout_s=timeout_s)
    job = make_job(plan, flags)
    findings = examine_host()[1] if job.remote_backend is None and job.plan.nodes == 1 else examine_job(job)
    healthy = all(finding.status != "error" for finding in findings)
    if job.has_own_terminal and as_json:
        click.echo(json.dumps({"ok": healthy, "findings": list(map(asdict, findings))}))
    elif job.has_own_terminal:
        _show(findings)
    sys.exit(0 if healthy else 1)


def _show(findings: "list[Finding]") -> None:
    from dtf.cluster.hosts import list_some
    from dtf.log import wants_colour

    all_hosts = {host for finding in findings for host in finding.hosts}
    width = max(len(finding.check) for finding in findings)
    for finding in findings:
        names_hosts = 0 < len(finding.hosts) < len(all_hosts) and finding.hosts[0] not in finding.message
        where = f"On {list_some(finding.hosts)}: " if names_hosts else ""
        status = click.style(f"{finding.status:<7}", fg=_COLOURS[finding.status] if wants_colour() else None)
        click.echo(f"{status}  {finding.check:<{width}}  {where}{finding.message}")
        if finding.fix:
            click.echo(f"{'':<7}  {'':<{width}}  Fix: {finding.fix}")
    errors, warnings = (sum(finding.status == status for finding in findings) for status in ("error", "warning"))
    where = f" on {len(all_hosts)} hosts" if len(all_hosts) > 1 else ""
    click.echo(f"\n{errors} error(s) and {warnings} warning(s){where}.")
