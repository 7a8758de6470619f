"""Stand-ins for PBS and Cray PALS, which Debian lacks. They follow OpenPBS's manual pages and ALCF's guides.

They run jobs for real, and refuse flags that those do not list. `install()` puts them in ./bin.
"""

import argparse
import os
import re
import shlex
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

from tests.lab.commands import program

HOSTS = ["alpha", "beta", "gamma"]


def install(*names):
    for name in names:
        program(name, f'exec {sys.executable} -m tests.lab.standins {name} {Path.cwd()} "$@"')


def qsub(folder, _):
    script = sys.stdin.read()
    parser = argparse.ArgumentParser(prog="qsub")
    for flag in "NqAjJr":
        parser.add_argument(f"-{flag}")
    parser.add_argument("-W", choices=[f"tolerate_node_failures={when}" for when in ("all", "job_start", "none")])
    parser.add_argument("-l", action="append", default=[])
    parser.add_argument("-V", action="store_true")
    header = re.match(r"(#.*\n|\n)*", script)[0]
    job = parser.parse_args([word for line in re.findall(r"^#PBS (.*)", header, re.M) for word in shlex.split(line)])
    if not re.fullmatch(r"[\w+.-]{1,230}", job.N, re.ASCII) or job.q not in (None, "debug"):
        sys.exit("qsub: Unknown queue" if job.q else "qsub: illegal -N value")
    resources = dict(item.split("=", 1) for item in job.l)
    nodes = int(resources["select"].partition(":")[0])
    hosts = HOSTS[:nodes] if resources.get("place") == "scatter" else HOSTS[:1] * nodes
    number = len(list(folder.glob("pbs/*"))) + 100
    if job.J is None:
        _run_job(folder / f"pbs/{number}.server.example.org", script, resources, hosts, job.V)
        print(f"{number}.server.example.org")
        return
    first, last = map(int, job.J.split("-"))
    if last <= first or job.r == "n":
        sys.exit("qsub: illegal -J value")
    for index in range(first, last + 1):
        place = folder / f"pbs/{number}[{index}].server.example.org"
        _run_job(place, script, resources, hosts, job.V, PBS_ARRAY_INDEX=str(index))
    print(f"{number}[].server.example.org")


def _run_job(place, script, resources, hosts, exports_all, **variables):
    place.mkdir(parents=True)
    (place / "script").write_text(script)
    if "walltime" in resources:
        (place / "limit").write_text(
            f"    Resource_List.walltime = {resources['walltime']}\n    stime = {time.ctime()}\n"
        )
    (place / "nodes").write_text("".join(f"{host}\n" for host in hosts))
    env = {
        **(os.environ if exports_all else {"PATH": "/bin:/usr/bin"}),
        **variables,
        "PBS_JOBID": place.name,
        "PBS_NODEFILE": str(place / "nodes"),
    }
    env |= {"PBS_O_WORKDIR": str(Path.cwd()), "NCPUS": "64", "OMP_NUM_THREADS": "64"}
    run = 'bash "$0/script" >"$0/spool" 2>&1 & echo $! >"$0/pid"; wait $!; echo $? >"$0/next"; mv "$0/next" "$0/code"'
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    subprocess.Popen(["sh", "-c", run, place], env=env, cwd="/", start_new_session=True, **quiet)


def qstat(folder, words):
    if "-x" in words and "NO_HISTORY" in os.environ:
        print("qstat: PBS is not configured to maintain job history", file=sys.stderr)
        return 0
    status = 0
    for job in (word for word in words if not word.startswith("-")):
        code = folder / "pbs" / job / "code"
        if not code.parent.exists() or (code.exists() and "-x" not in words):
            print(f"qstat: Unknown Job Id {job}", file=sys.stderr)
            status = 153
            continue
        print(f"Job Id: {job}\n    job_state = {'F' if code.exists() else 'R'}")
        if code.with_name("limit").exists():
            print(code.with_name("limit").read_text(), end="")
        print("    Variable_List = A=b,\n\tjob_state = Q,BASH_FUNC_module%%=() {  eval x\n}")
        if code.exists():
            ending = "termin\n\tated" if code.with_name("deleted").exists() else "finished"
            print(f"    comment = Job run at Fri on (alpha) and {ending}\n    Exit_status = {code.read_text()}")
    return status


def qdel(folder, words):
    (folder / "pbs" / words[0] / "deleted").touch()
    os.kill(int((folder / "pbs" / words[0] / "pid").read_text()), signal.SIGTERM)


def mpiexec(_, words):
    if words == ["--version"]:
        print("mpiexec version 1.8.0 revision 0")
        return 0
    parser = argparse.ArgumentParser(prog="mpiexec", allow_abbrev=False)
    parser.add_argument("-n", type=int, required=True)
    parser.add_argument("--ppn", type=int, required=True)
    parser.add_argument("--hostfile", default=os.environ.get("PBS_NODEFILE"))
    parser.add_argument("--cpu-bind", choices=["none", "depth"])
    for flag in ("envall", "no-transfer", "no-abort-on-failure"):
        parser.add_argument(f"--{flag}", action="store_true")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    job = parser.parse_args(words)
    assert ":" not in job.command
    hosts, ranks, apid = Path(job.hostfile).read_text().split(), [], uuid.uuid4()
    for rank in range(job.n):
        node, local_rank = divmod(rank, job.ppn)
        env = {**os.environ, "PALS_RANKID": rank, "PALS_LOCAL_RANKID": local_rank, "PALS_NODEID": node}
        env |= {"PALS_LOCAL_SIZE": min(job.ppn, job.n - node * job.ppn), "PALS_APID": apid}
        there = [
            "env",
            "-i",
            f"--chdir={Path.cwd()}",
            *(f"{name}={value}" for name, value in env.items()),
            *job.command,
        ]
        ranks.append(subprocess.Popen(["ssh", "-n", hosts[node], shlex.join(there)]))
    return max(rank.wait() for rank in ranks)


if __name__ == "__main__":
    sys.exit(globals()[sys.argv[1]](Path(sys.argv[2]), sys.argv[3:]))
