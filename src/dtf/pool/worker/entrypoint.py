"""What runs inside a sandbox. It reads one order from stdin, and answers on stdout; all else goes to stderr.

stdin stays open as its line to the worker: a further line tells the job to save and leave, and its end kills the job.
"""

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
import tempfile
import threading
import venv
from pathlib import Path
from typing import IO, Any

from dtf import __version__
from dtf.errors import DtfError, UsageError
from dtf.launch.boards import FixedBoard
from dtf.launch.command import resolve_command
from dtf.launch.output import Console
from dtf.launch.plan import Plan, fit
from dtf.launch.supervisor import supervise
from dtf.link.channel import RANK_MARK
from dtf.link.rounds import ISLAND_SETUP
from dtf.log import speak_as_launcher

Answer = dict[str, Any]
_JOIN_S = 60
_NO_NETWORK = re.compile(
    r"name resolution|Name or service not known|Network is unreachable|gaierror|URLError|urlopen error"
    r"|ConnectError|NewConnectionError|Could not resolve host|couldn't connect to|Couldn't reach|Error downloading"
)
_SEND_DATA = (
    "A job on this worker has no network, so it cannot download. Download the data on your own machine and send it "
    "along: `dtf submit --data FOLDER`, or data=FOLDER in Python. The job finds it at the same path."
)
_SEND_FILE = "If you have that file, git may ignore it or it is outside the project. Send it with `dtf submit --data`."


class _Marking(Console):
    def write(self, stream: str, lines: bytes, speaker: object = None) -> None:
        if isinstance(speaker, int):
            lines = re.sub(rb"(?m)^(?!\Z)", f"{RANK_MARK}{speaker} ".encode(), lines)
        super().write(stream, lines, speaker)


def describe(has_gpus: bool) -> Answer:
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


def install(environment: str, requirements: str) -> Answer:
    """Into a virtual environment that sees this Python's own packages, and so its torch."""
    venv.create(environment, symlinks=True)
    folders = [*site.getsitepackages(), *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)]
    lines = "".join(f"import site; site.addsitedir({folder!r})\n" for folder in folders)
    (next(Path(environment).glob("lib/python*/site-packages")) / "worker.pth").write_text(lines)
    python, listing = f"{environment}/bin/python", Path(".dtf-requirements.txt")
    listing.write_text(requirements, "utf-8")
    if not importlib.util.find_spec("pip"):
        subprocess.run([python, "-I", "-m", "ensurepip"], stdin=subprocess.DEVNULL, check=False)
    flags = ["--no-input", "--no-cache-dir", "--disable-pip-version-check", "--progress-bar", "off"]
    if subprocess.call([python, "-I", "-m", "pip", "install", *flags, "-r", listing], stdin=subprocess.DEVNULL):
        return {"how": "failed", "text": "pip could not install requirements.txt. Its own words are in the job's log."}
    return {"how": "finished", "code": 0}


def run(command: list[str], meeting: dict[str, Any] | None, has_network: bool, **settings: Any) -> Answer:
    if command[0] in ("python", "python3"):
        command = [sys.executable, *command[1:]]
    command, program = resolve_command(command, module=False, no_python=False)
    if has_rounds := ISLAND_SETUP in os.environ:
        settings["max_restarts"] = 0  # An island that breaks off comes back as a newcomer.
        _have_torch_call_us()
    plan = Plan(command, program, **settings, join_timeout_s=_JOIN_S)
    board = meeting and FixedBoard(meeting["host"], [meeting["port"]], meeting["secret"])
    outcome = supervise(plan, fit(plan), board or None, console=_Marking(), keyboard=False)
    failure = outcome.failure
    if outcome.signal:
        return {"how": "broken", "text": "the job was stopped by a signal"}
    if failure is None:
        return {"how": "finished", "code": 0}
    if plan.nodes > 1 and (failure.rank is None or failure.secondary):
        return {"how": "broken", "text": f"the machines lost each other ({failure.summary})"}
    if has_rounds and not failure.exception and not failure.is_deliberate:
        return {"how": "broken", "text": failure.summary}
    advice = _SEND_DATA if not has_network and _NO_NETWORK.search(failure.error) else ""
    advice = advice or _SEND_FILE * failure.exception.startswith("FileNotFoundError")
    if not outcome.shown and not plan.node_rank:
        print(failure.error.rstrip(), file=sys.stderr)
    cause = failure.exception and f": {failure.exception.rstrip('.')}"
    return {
        "how": "failed",
        "code": failure.code,
        "text": f"{failure.summary}{cause}.{failure.advice} {advice}".strip(),
    }


def _have_torch_call_us() -> None:
    """Through the entry point that it loads at import, so that a script that knows nothing of dtf gets rounds too."""
    package = Path(tempfile.mkdtemp(), "dtf_rounds-0.dist-info")
    package.mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: dtf-rounds\nVersion: 0\n")
    (package / "entry_points.txt").write_text("[torch.backends]\ndtf = dtf.comm.takeover:install\n")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(package.parent)]))


def _obey(line: IO[bytes]) -> None:
    for _ in line:
        os.kill(os.getpid(), signal.SIGTERM)
    os._exit(1)  # The ranks' guard sees to the rest.


def main() -> None:
    speak_as_launcher()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Ranks would inherit a service's SIG_IGN.
    line, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    order = json.loads(line.readline())
    threading.Thread(target=_obey, args=(line,), daemon=True).start()
    os.chdir(order.pop("directory"))  # Only now, so that no file of the job's is taken for a module of ours.
    os.environ.update(order.pop("variables", {}))
    try:
        verbs: dict[str, Any] = {"describe": describe, "install": install, "run": run}
        answer = verbs[order.pop("verb")](**order)
    except DtfError as error:
        answer = {"how": "failed", "code": 2} if isinstance(error, UsageError) else {"how": "broken"}
        answer["text"] = str(error)
    print(json.dumps(answer), file=answers, flush=True)
    sys.stdout.flush()
    os._exit(0)  # A thread is still reading stdin.


if __name__ == "__main__":
    main()
