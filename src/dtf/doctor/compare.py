"""Compares several hosts' reports: their versions, their links and their GPUs' speeds. No I/O."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median, median_high
from typing import Any, TypedDict

from dtf.cluster.hosts import list_some
from dtf.doctor.compute import Facts, describe_devices
from dtf.doctor.findings import Finding, error, ok, warning
from dtf.doctor.links import Link


class Report(TypedDict):
    """What each host sends to the first."""

    host: str
    facts: Facts
    #: Each a `Finding`, as a dict.
    findings: list[dict[str, Any]]
    links: list[Link]


#: A link or a GPU is slow below this share of the usual one's speed.
_SLOW_LINK, _SLOW_GPU = 1 / 4, 2 / 3


def compare(reports: Sequence[Report]) -> list[Finding]:
    """The findings about hosts that differ from the others, or that cannot be reached."""
    return [*_versions(reports), *_reach(reports), *_link_speeds(reports), *_gpu_speeds(reports)]


def _versions(reports: Sequence[Report]) -> Iterator[Finding]:
    alike = True
    for key in ("python", "dtf", "torch", "backend", "driver", "devices"):
        hosts: defaultdict[str, list[str]] = defaultdict(list)
        for report in reports:
            value = describe_devices(report["facts"]) if key == "devices" else report["facts"].get(key)
            hosts[value or "missing"].append(report["host"])
        if len(hosts) > 1:
            alike, usual = False, max(hosts, key=lambda value: len(hosts[value]))
            where = "; ".join(f"{value} on {list_some(names)}" for value, names in hosts.items())
            if key in ("dtf", "torch", "backend"):
                finding = error("versions", f"Hosts differ in {key}: {where}.", "Install one version on all of them.")
            else:
                finding = warning("versions", f"Hosts differ in {key}: {where}.", "Make them alike, if jobs misbehave.")
            yield replace(finding, hosts=tuple(name for value in hosts if value != usual for name in hosts[value]))
    if alike:
        yield ok("versions", f"All {len(reports)} hosts have the same software and devices")


def _reach(reports: Sequence[Report]) -> Iterator[Finding]:
    failures: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for report in reports:
        for link in report["links"]:
            if "error" in link:
                failures[reports[link["to"]]["host"]][report["host"]] = link["error"]
    for host, callers in failures.items():
        message = f"{host} cannot be reached from {list_some(callers)}: {next(iter(callers.values()))}."
        fix = "Let the job's hosts in on all TCP ports, check routes and MTU, or name another NCCL_SOCKET_IFNAME."
        yield replace(error("reach", message, fix), hosts=(host,))
    if not failures:
        yield ok("reach", f"All {sum(len(report['links']) for report in reports)} connections that were tried work")


def _link_speeds(reports: Sequence[Report]) -> Iterator[Finding]:
    links = [(report["host"], link) for report in reports for link in report["links"] if "error" not in link]
    if not links:
        return
    # A host is judged by its best link, since every host has a slow link to the slow one.
    best: dict[str, dict[str, float]] = {"sends": defaultdict(float), "receives": defaultdict(float)}
    for sender, link in links:
        for verb, host in (("sends", sender), ("receives", reports[link["to"]]["host"])):
            best[verb][host] = max(best[verb][host], link["gbit_s"])
    usual = median_high([rate for rates in best.values() for rate in rates.values()])
    slow = [(host, verb, r) for verb, rates in best.items() for host, r in rates.items() if r < usual * _SLOW_LINK]
    for host, verb, rate in slow:
        message = f"{host} is slow: it {verb} {rate:.3g} Gbit/s, where others manage {usual:.3g}."
        fix = "Check its cable, its link's speed and its load, or leave it out: it holds back every step."
        yield replace(warning("links", message, fix), hosts=(host,))
    if not slow:
        rate, ping_ms = median(link["gbit_s"] for _, link in links), median(link["ping_ms"] for _, link in links)
        yield ok("links", f"One TCP stream carries {rate:.3g} Gbit/s, and a round trip takes {ping_ms:.2g} ms")


def _gpu_speeds(reports: Sequence[Report]) -> Iterator[Finding]:
    models: defaultdict[str, list[tuple[str, int, float]]] = defaultdict(list)
    for report in reports:
        for index, device in enumerate(report["facts"].get("devices", [])):
            if "tflops" in device:
                models[device["name"]].append((report["host"], index, device["tflops"]))
    for devices in models.values():
        usual = median_high(tflops for _, _, tflops in devices)
        for host, index, tflops in devices:
            if tflops < usual * _SLOW_GPU:
                message = f"GPU {index} on {host} is slow: {tflops:.0f} TFLOP/s, where its like manage {usual:.0f}."
                fix = "See whether another job uses it, or it is throttled, or leave the host out."
                yield replace(warning("gpu speed", message, fix), hosts=(host,))
