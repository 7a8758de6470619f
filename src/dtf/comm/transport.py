"""Finds out which transports NCCL uses. It says so only in its log, and falls back to TCP silently."""

import os
import re
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from dtf.cluster import rdma
from dtf.cluster.hosts import list_some
from dtf.cluster.variables import is_on
from dtf.errors import DtfError
from dtf.log import get_logger
from dtf.rpc import control

SOCKETS = "sockets"
_WITHIN_HOST = ("NVLink", "xGMI", "PCIe", "shared memory")

#: The job's transports, once `dtf.init()` has settled them. Empty if they are not known.
in_use: list[str] = []


class _RankReport(NamedTuple):
    """What each rank tells rank 0 about its network."""

    host: str
    transports: list[str]
    has_rdma_ports: bool
    requires_rdma: bool


@contextmanager
def nccl_log(wanted: bool) -> Iterator[list[str]]:
    """Around NCCL's start and first collective: a list that then holds this rank's transports.

    A process has one NCCL log, so a user's NCCL_DEBUG is left alone unless the answer is needed.
    """
    found: list[str] = []
    needed = is_on("DTF_REQUIRE_RDMA") or "DTF_TRACE_NCCL" in os.environ
    if not wanted or (not needed and os.environ.get("NCCL_DEBUG", "VERSION").upper() != "VERSION"):
        yield found
        return
    with tempfile.TemporaryDirectory(prefix="dtf-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "nccl.log")
        settings = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,GRAPH", "NCCL_DEBUG_FILE": str(path)}
        before = {name: os.environ[name] for name in settings if name in os.environ}
        os.environ.update(settings)
        failed = True
        try:
            yield found
            failed = False
        finally:
            for name in settings:
                del os.environ[name]
            os.environ.update(before)
            text = path.read_text(errors="replace") if path.exists() else ""
            found += parse_nccl_log(text)
            if failed or before.get("NCCL_DEBUG", "").upper() in ("INFO", "TRACE"):
                sys.stderr.write(text)


def parse_nccl_log(text: str) -> list[str]:
    """The transports that NCCL's INFO log names, such as "NVLink" and "InfiniBand"."""
    found = set()
    ring = re.search(r"Pattern 4,.* type (\w+)/", text)
    if "via P2P/" in text:  # What follows P2P is the way that memory is mapped. The ring's type names the link.
        links = {"NVL": "NVLink", "NVB": "NVLink", "XGMI": "xGMI"}
        found.add("NVLink" if "via P2P/MNNVL" in text else links.get(ring[1] if ring else "", "PCIe"))
    if "via SHM" in text:
        found.add("shared memory")
    for network in re.findall(r"via (?:COLL)?NET/([^/\n]+)/", text):
        provider = re.search(r"Selected provider is ([\w;]+)", text, re.IGNORECASE)
        if network == "Socket":
            found.add(SOCKETS)
        elif network.startswith(("IB", "SHARP")):
            layers = re.findall(r"\]\S+/(IB|RoCE)\b", "".join(re.findall(r"NET/IB : Using.*", text)))
            found.update("InfiniBand" if layer == "IB" else layer for layer in layers or ["IB"])
        elif provider:
            name = provider[1].partition(";")[0]
            found.add({"tcp": SOCKETS, "sockets": SOCKETS, "efa": "EFA", "cxi": "Slingshot"}.get(name, name))
        else:
            found.add(network)
    return sorted(found)


def settle(backend: str, found: list[str]) -> None:
    """Gather the ranks' transports into `in_use`. Warn of a fallback to TCP, or raise if RDMA is required."""
    has_ports = backend == "nccl" and bool(rdma.find_ports())
    transports = [SOCKETS] if backend == "gloo" else found
    mine = list(_RankReport(socket.gethostname(), transports, has_ports, is_on("DTF_REQUIRE_RDMA")))
    in_use[:] = control.current().gather_and_broadcast("dtf.init", mine, partial(_check_transports, backend))


def _check_transports(backend: str, ranks: list[Any]) -> list[str]:
    reports = [_RankReport(*fields) for fields in ranks]
    used = sorted({name for report in reports for name in report.transports})
    if len({report.host for report in reports}) == 1:
        return used
    on_tcp = sorted({report.host for report in reports if SOCKETS in report.transports})
    fallback = (
        f"NCCL uses TCP sockets, not RDMA, on {list_some(on_tcp)}. Run `dtf doctor` there, and check NCCL_IB_DISABLE, "
        "NCCL_NET and NCCL_IB_HCA. EFA and Slingshot need the aws-ofi-nccl plugin."
    )
    if any(report.requires_rdma for report in reports):
        if backend != "nccl":
            raise DtfError(f"RDMA is required, but only NCCL can be held to that, and this job uses {backend}.")
        if on_tcp:
            raise DtfError(f"RDMA is required, but {fallback}")
        if set(used) <= set(_WITHIN_HOST) and "NVLink" not in used:
            raise DtfError("RDMA is required, but NCCL's log names no network. Call dtf.init() before any use of NCCL.")
    elif on_tcp and any(report.has_rdma_ports for report in reports):
        get_logger().warning("%s", fallback)
    return used
