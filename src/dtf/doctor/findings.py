"""The results of the doctor's checks."""

from collections.abc import Iterable
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Finding:
    """The result of one check, with the fix if it found a problem."""

    check: str
    #: ok, warning or error. Only an error stops training.
    status: str
    message: str
    fix: str | None = None
    #: The hosts that it is about, where several were examined.
    hosts: tuple[str, ...] = ()


def ok(check: str, message: str) -> Finding:
    """A check that has passed."""
    return Finding(check, "ok", message)


def warning(check: str, message: str, fix: str) -> Finding:
    """A problem that may slow training down, or stop some jobs."""
    return Finding(check, "warning", message, fix)


def error(check: str, message: str, fix: str) -> Finding:
    """A problem that stops training."""
    return Finding(check, "error", message, fix)


def merge(findings: Iterable[tuple[str, Finding]]) -> list[Finding]:
    """Each problem once, with all the hosts that have it. Of the hosts that pass a check, the first speaks for all."""
    groups: dict[object, tuple[Finding, dict[str, None]]] = {}
    checks: dict[str, int] = {}
    for host, finding in findings:
        checks.setdefault(finding.check, len(checks))
        groups.setdefault(finding.check if finding.status == "ok" else finding, (finding, {}))[1][host] = None
    merged = (replace(finding, hosts=tuple(hosts)) for finding, hosts in groups.values())
    return sorted(merged, key=lambda finding: checks[finding.check])
