"""The program that runs inside a sandbox. It reads one request from stdin and answers on stdout; the log is stderr.

stdin stays open: a further line tells the job to save and exit, and the end of stdin kills the job.
"""

import ast
import ctypes
import importlib.metadata
import importlib.util
import json
import os
import re
import signal
import site
import subprocess
import sys
import threading
import venv
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import IO

from dtf import __version__
from dtf.cluster.programs import output_of, whole_exception_in
from dtf.errors import DtfError, UsageError
from dtf.launch.agent.output import Console
from dtf.launch.agent.supervisor import supervise
from dtf.launch.command import resolve_command
from dtf.launch.plan import LaunchPlan, local_resources
from dtf.launch.recovery.restarts import Failure
from dtf.launch.rendezvous.discovery import StaticDiscovery
from dtf.log import speak_as_launcher
from dtf.pool.worker import messages
from dtf.pool.worker.messages import Result
from dtf.rpc.channel import ISLAND_SETUP, RANK_MARK

#: In characters. Even as JSON escapes, they fit the 64 KiB that the worker reads of an answer.
_LONGEST_EXCEPTION = 5000
_NO_NETWORK = re.compile(
    r"name resolution|Name or service not known|Network is unreachable|gaierror|URLError|urlopen error"
    r"|ConnectError|NewConnectionError|Could not resolve host|couldn't connect to|Couldn't reach|Error downloading"
)
_SEND_DATA = (
    "A job on this worker has no network, so it cannot download. Download the data on your own machine and send it "
    "along: `dtf submit --data FOLDER`, or data=FOLDER in Python. The job finds it at the same path."
)
_SEND_FILE = "If you have that file, git may ignore it or it is outside the project. Send it with `dtf submit --data`."


class _RankMarkingConsole(Console):
    """Marks each line with the rank that wrote it, so that the server can filter the log by rank."""

    def write(self, stream: str, lines: bytes, speaker: object = None) -> None:
        if isinstance(speaker, int):
            lines = re.sub(rb"(?m)^(?!\Z)", f"{RANK_MARK}{speaker} ".encode(), lines)
        super().write(stream, lines, speaker)


def describe(has_gpus: bool) -> dict[str, str | None]:
    """Check that the directory can be written and that CUDA starts. Returns the versions of Python, torch and dtf."""
    Path("written").touch()
    try:
        if has_gpus and (code := ctypes.CDLL("libcuda.so.1").cuInit(0)):
            sys.exit(f"CUDA does not start in there (error {code})")
    except OSError as error:
        sys.exit(f"NVIDIA's driver is not found in there ({error})")
    try:
        torch = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        torch = None
    return {"python": "{}.{}".format(*sys.version_info), "torch": torch, "dtf": __version__}


def pip_settings() -> dict[str, str]:
    """What the lender's `--env` and image tell pip, by the names of its options, and the variables for a proxy."""
    listed = output_of([sys.executable, "-I", "-m", "pip", "config", "list"])
    found = re.findall(r"(?m)^(?:global|install)\.([\w-]+)=(.*)$", listed)
    settings = {name: ast.literal_eval(value) for name, value in found}
    for name, value in sorted(os.environ.items()):  # Lower case comes last, and wins.
        if name.startswith("PIP_"):
            settings[name.removeprefix("PIP_").lower().replace("_", "-")] = value
        elif name.lower().endswith("_proxy"):
            settings[name.lower()] = value
    return settings


def install(environment: str, requirements: str, proxy: str | None) -> Result:
    """Install `requirements` in a new virtual environment that sees this Python's own packages, and so its torch."""
    from dtf.pool.worker.proxy import proxy_variables

    venv.create(environment, symlinks=True)
    folders = site.getsitepackages()
    if site.ENABLE_USER_SITE:
        folders.append(site.getusersitepackages())
    lines = "".join(f"import site; site.addsitedir({folder!r})\n" for folder in folders)
    (next(Path(environment).glob("lib/python*/site-packages")) / "worker.pth").write_text(lines)
    python, listing = f"{environment}/bin/python", Path(".dtf-requirements.txt")
    listing.write_text(requirements, "utf-8")
    if not importlib.util.find_spec("pip"):
        subprocess.run([python, "-I", "-m", "ensurepip"], stdin=subprocess.DEVNULL, check=False)
    flags = ["--no-input", "--no-cache-dir", "--disable-pip-version-check", "--progress-bar", "off"]
    command = [python, "-I", "-m", "pip", "install", *flags, "-r", str(listing)]
    with ExitStack() as stack:
        variables = stack.enter_context(proxy_variables(proxy)) if proxy else {}
        code = subprocess.call(command, stdin=subprocess.DEVNULL, env={**os.environ, **variables})
    if code:
        return {"how": "failed", "text": "pip could not install requirements.txt. Its own words are in the job's log."}
    return {"how": "finished", "code": 0}


def run(request: messages.RunRequest) -> Result:
    """Launch this machine's ranks and wait for them. An ending that is not the job's fault is "broken"."""
    plan = LaunchPlan(**request.plan)
    os.environ.update(plan.env)
    command = plan.command
    if command[0] in ("python", "python3"):
        command = [sys.executable, *command[1:]]
    command, program = resolve_command(command, module=False, no_python=False)
    plan = replace(plan, command=command, program=program, keyboard=False, env=dict(os.environ))
    has_rounds = ISLAND_SETUP in os.environ
    if has_rounds:  # An island that breaks off comes back as a newcomer.
        plan = replace(plan, max_restarts=0)
    first = request.rendezvous
    discovery = StaticDiscovery(first["host"], [first["port"]], first["secret"]) if first else None
    outcome = supervise(plan, local_resources(plan), discovery, console=_RankMarkingConsole())
    failure = outcome.failure
    if outcome.signal:
        return {"how": "broken", "text": "the job was stopped by a signal"}
    if failure is None:
        return {"how": "finished", "code": 0}
    if plan.nodes > 1 and (failure.rank is None or failure.secondary):
        return {"how": "broken", "text": f"the machines lost each other ({failure.summary})"}
    if has_rounds and not failure.exception and not failure.is_deliberate:
        return {"how": "broken", "text": failure.summary}
    advice = ""
    if not request.has_network and _NO_NETWORK.search(failure.error):
        advice = _SEND_DATA
    elif failure.exception.startswith("FileNotFoundError"):
        advice = _SEND_FILE
    if not outcome.shown and not plan.node_rank:
        print(failure.error.rstrip(), file=sys.stderr)
    return {"how": "failed", "code": failure.code, "text": describe_failure(failure, advice)}


def describe_failure(failure: Failure, advice: str) -> str:
    """A failed job's error: the rank, its whole exception, and what to do."""
    exception = whole_exception_in(failure.error)
    if len(exception) > _LONGEST_EXCEPTION:
        half = _LONGEST_EXCEPTION // 2
        exception = f"{exception[:half]}\n[The rest is in the job's log.]\n{exception[-half:]}"
    advice = f"{failure.advice} {advice}".strip()
    if "\n" in exception:
        return f"{failure.summary}: {exception}\n{advice}".strip()
    cause = exception and f": {exception.rstrip('.')}"
    return f"{failure.summary}{cause}. {advice}".strip()


def _handle(request: messages.Request) -> Mapping[str, object]:
    match request:
        case messages.DescribeRequest():
            return describe(request.has_gpus)
        case messages.PipSettingsRequest():
            return pip_settings()
        case messages.InstallRequest():
            return install(request.environment, request.requirements, request.proxy)
        case messages.RunRequest():
            return run(request)


def _watch_stdin(stdin: IO[bytes]) -> None:
    for _ in stdin:
        os.kill(os.getpid(), signal.SIGTERM)
    os._exit(1)  # The launcher's reaper then kills the ranks.


def main() -> None:
    """Carry out one request, and exit."""
    speak_as_launcher()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Ranks would inherit a service's SIG_IGN.
    stdin, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    request, directory = messages.decode_request(stdin.readline())
    threading.Thread(target=_watch_stdin, args=(stdin,), daemon=True).start()
    os.chdir(directory)  # Only now, so that no file of the job's is taken for a module of ours.
    try:
        answer = _handle(request)
    except UsageError as error:
        answer = Result(how="failed", code=2, text=str(error))
    except DtfError as error:
        answer = Result(how="broken", text=str(error))
    print(json.dumps(answer), file=answers, flush=True)
    sys.stdout.flush()
    os._exit(0)  # A thread is still reading stdin.


if __name__ == "__main__":
    main()
