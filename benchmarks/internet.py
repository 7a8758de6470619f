"""Rounds over home connections, beside stock DDP and Hivemind. It makes hosts in namespaces, and so needs root.

dtf's workers sit behind routers that let nothing in, and reach a TLS server. The peers get open ports. Every link takes
20 Mbit/s up and 100 down, and every round trip 50 ms.
"""

import argparse
import importlib.util
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from hashlib import sha256
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from urllib.parse import urlencode

from slow_links import curve

import dtf
from dtf.pool.protocol.base import WORKER_HEADER
from dtf.rpc.http_messages import API

HERE = Path(__file__).absolute().parent
sys.path.insert(0, str(HERE.parent))

from tests.lab.homes import homes  # noqa: E402
from tests.lab.pool import Talker, server  # noqa: E402

UP, DOWN, ROUND_TRIP_MS = 20, 100, 50
NAMES = ("ada", "bo", "cy", "dee")
SPARSE_GPT2_BYTES = 2_369_718


def result_in(output):
    if not (found := re.search(r"result: (.*)", output)):
        sys.exit(f"The job failed:\n{output}")
    return json.loads(found[1])


@contextmanager
def pool(count):
    """What runs a function of internet_jobs.py on that many homes."""
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        for name in "internet_jobs.py", "tasks.py":
            shutil.copy(HERE / name, folder)
        hub, machines = stack.enter_context(
            homes(*NAMES[:count], up_mbit=UP, down_mbit=DOWN, delay_ms=ROUND_TRIP_MS / 2)
        )
        room = stack.enter_context(server("--host", hub.address, host=hub)).room()
        for host in machines:
            stack.enter_context(room.worker(host.name, "--env", "OMP_NUM_THREADS=1", host=host))

        def run(name, *arguments):
            words = ["-n", count, "-f", "python", "internet_jobs.py", name, json.dumps(arguments)]
            done = hub.dtf("submit", *room.flags, *words, cwd=folder, timeout=None)
            return result_in(done.stdout + done.stderr)

        yield run


def peer_step_s(name, *arguments, bits=None):
    """On two routers themselves. A packet between them is delayed on both of their links."""
    with homes(*NAMES[:2], up_mbit=UP, down_mbit=DOWN, delay_ms=ROUND_TRIP_MS / 4) as (hub, machines):
        first, launches = machines[0].router.address, []
        words = [HERE / "internet_jobs.py", name, json.dumps([*arguments, *[first, bits] * bool(bits)])]
        for number, machine in enumerate(machines):
            flags = f"--nnodes 2 --node-rank {number} -ppn 1 --master-addr {first} --master-port 29500".split()
            launch = ["env", "OMP_NUM_THREADS=1", sys.executable, "-m", "dtf", "launch", *flags, *words]
            launches.append(subprocess.Popen([*machine.router.prefix(hub.folder), *launch], stdout=subprocess.PIPE))
        return result_in("".join(launch.communicate()[0].decode() for launch in launches))


def race(args):
    points = [args.ddp] if args.ddp else dtf.spawn(curve, args, "ddp", args.lr, args.steps)
    steps, target = min(points, key=lambda point: point[1])
    print(f"GPT {args.model} on two homes, to a held-out loss of {target:.4f}\n")
    print("| | Steps | Seconds a step | Seconds | Sooner than DDP |\n" + "| --- " * 5 + "|")
    ddp_s = steps * peer_step_s("ddp_steps", args.model, args.batch_size, 5)

    def row(title, steps, seconds, has_reached=True):
        over, under = ("", "") if has_reached else ("over ", "under ")
        cells = (
            f"{over}{steps:,.0f}",
            f"{seconds / steps:.3f}",
            f"{over}{seconds:,.0f}",
            f"{under}{ddp_s / seconds:.1f}x",
        )
        print(f"| {title} | {' | '.join(cells)} |", flush=True)

    row("DDP", steps, ddp_s)
    for bits in (16, 8) if importlib.util.find_spec("hivemind") else ():
        row(
            f"Hivemind, {bits} bits",
            steps,
            steps * peer_step_s("hivemind_steps", args.model, args.batch_size, 5, bits=bits),
        )
    with pool(2) as run:
        for local in args.local_steps:
            taken, seconds, loss = run("race", args.model, args.batch_size, args.lr, 2 * args.steps, target, local)
            row("dtf, sparse" + f", {local} local steps" * (local > 1), taken, seconds, loss <= target)


def transfer(args):
    print("| Payload | MB | The links allow, s | A round, s | Ratio |\n" + "| --- " * 5 + "|")
    with pool(4) as run:
        for codec in args.codecs:
            size, seconds = run("transfer", codec, 9 if codec == "sparse" else 1)
            least_s = max(8 * size / UP, 3 * 8 * size / DOWN) / 1e6 + ROUND_TRIP_MS / 1000
            took = f"{median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})"
            print(
                f"| {codec} | {size / 1e6:.2f} | {least_s:.2f} | {took} | {median(seconds) / least_s:.2f} |", flush=True
            )


def unequal(_):
    print("| Seconds a step | Samples a second, each alone | Together | Share |\n" + "| --- " * 4 + "|")
    with pool(3) as run:
        for batch_size, own, together in run("unequal", [56, 112, 224], 0.02, 1):
            print(f"| {batch_size / together:.2f} | {own:.1f} | {together:.1f} | {together / own:.0%} |")


def simulate_island(room, talker, order, number, blob):
    """One round, with no more work than it takes to move the bytes."""
    headers = {"Authorization": f"Bearer {room.lender}", WORKER_HEADER: talker.key, "Content-Type": "application/json"}
    line, path = HTTPConnection(room.url.removeprefix("http://")), f"{API}/tasks/{order.id}/rounds/{number}"
    about = {"offset": 0, "size": len(blob), "checksum": sha256(blob).hexdigest(), "kind": "fixed"}
    line.request("PUT", f"{path}?{urlencode(about)}", blob, headers)
    assert json.load(line.getresponse())["have"] == len(blob)
    have = {}
    while True:
        line.request("POST", path, json.dumps({"have": have}), headers)
        answer = line.getresponse()
        while sizes := answer.read(12):
            message = json.loads(answer.read(int.from_bytes(sizes[:4], "big")))
            if "outcome" in message:
                return line.close()
            have[message["island"]] = message["offset"] + len(answer.read(int.from_bytes(sizes[4:], "big")))


def scale(args):
    print("| Islands | The server sends, MB | A round, s | The server's CPU, s | A home's links need, s |")
    print("| --- " * 5 + "|")
    blob = bytes(SPARSE_GPT2_BYTES)
    for count in args.islands:
        with server("--worker-timeout", 3600) as made, ThreadPoolExecutor(count) as threads:
            room, seconds = made.room(), []
            talkers = [Talker(room, f"home {index}") for index in range(count)]
            with tempfile.TemporaryDirectory() as folder:
                subprocess.run(
                    [sys.executable, "-m", "dtf", "submit", *room.flags, "-n", str(count), "true"],
                    cwd=folder,
                    capture_output=True,
                    check=True,
                )
            islands = [(talker, talker.take()) for talker in talkers]
            cpu_s = -sum(made.itself.cpu_times()[:2])
            for number in range(3):
                began = time.perf_counter()
                for done in [threads.submit(simulate_island, room, *island, number, blob) for island in islands]:
                    done.result()
                seconds.append(time.perf_counter() - began)
            cpu_s += sum(made.itself.cpu_times()[:2])
        sent_mb, links_s = count * (count - 1) * len(blob) / 1e6, 8e-6 * len(blob) * max(1 / UP, (count - 1) / DOWN)
        print(f"| {count} | {sent_mb:,.0f} | {median(seconds):.2f} | {cpu_s / 3:.2f} | {links_s:.2f} |", flush=True)


def main():
    parts = {part.__name__: part for part in (race, transfer, unequal, scale)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--model", default="3M")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--steps", type=int, default=800, help="DDP's, which set the loss to reach")
    parser.add_argument("--lr", type=float, default=0.0005, help="default: DDP's best, which slow_links.py finds")
    parser.add_argument("--ddp", type=float, nargs=2, metavar=("STEPS", "LOSS"), help="DDP's result, if it is known")
    parser.add_argument("--local-steps", type=int, nargs="*", default=[1, 5])
    parser.add_argument("--codecs", nargs="+", choices=["sparse", "int8"], default=["sparse", "int8"])
    parser.add_argument("--islands", type=int, nargs="+", default=[2, 4, 8, 16, 32, 64])
    args = parser.parse_args()
    for name in args.parts:
        parts[name](args)
        print()


if __name__ == "__main__":
    main()
