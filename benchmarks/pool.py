"""The pool under load, a large upload, and the time from `dtf submit` to the first step. All through TLS."""

import argparse
import asyncio
import json
import math
import os
import random
import secrets
import ssl
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import psutil
from common import spread
from sqlalchemy import insert

sys.path.insert(0, str(Path(__file__).absolute().parents[1]))
from dtf.pool.server import tables
from tests.lab.commands import DTF, free_port
from tests.lab.pool import BUILD, server

FIRST_STEP = """
import time, torch, dtf
model = dtf.DistributedModel(torch.nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters())
for step in dtf.Run(torch.randn(64, 8), model, optimizer, steps=1, batch_size=8):
    for x in step:
        step.backward(model(x).square().mean())
    optimizer.step()
    print("stepped at", time.time())
"""


@contextmanager
def pool():
    port = free_port()
    with server("--port", port, "--public-url", f"https://127.0.0.1:{port}") as made:
        yield made, made.room()


def peak_mb(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


class Line:
    """Kept connections, as many as are in use at once, like httpx's. It is bare, as it shares the cores."""

    context = ssl._create_unverified_context()

    def __init__(self, room, token, times, key=""):
        self._port, self._times, self._idle = int(room.url.rpartition(":")[2]), times, []
        self._headers = f"Host: pool\r\nAuthorization: Bearer {token}\r\nDtf-Worker: {key}\r\n"

    async def ask(self, label, method, path, body=None):
        text, began = b"" if body is None else json.dumps(body).encode(), time.monotonic()
        while self._idle and began - self._idle[0][0] > 50:
            self._idle.pop(0)[2].close()
        reader, writer = (
            self._idle.pop()[1:]
            if self._idle
            else await asyncio.open_connection("127.0.0.1", self._port, ssl=self.context)
        )
        head = f"{method} {path} HTTP/1.1\r\n{self._headers}Content-Type: application/json\r\n"
        writer.write(f"{head}Content-Length: {len(text)}\r\n\r\n".encode() + text)
        answer = (await reader.readuntil(b"\r\n\r\n")).lower()
        size = int(answer.partition(b"content-length:")[2].partition(b"\r")[0] or 0)
        content = await reader.readexactly(size)
        assert answer[9:10] == b"2", (path, content)
        self._idle.append((time.monotonic(), reader, writer))
        self._times[label].append((began, time.monotonic() - began))
        return json.loads(content) if size else None


async def worker(room, times, number, tree, job_s):
    """It asks what a real one asks, and as often."""
    key, tasks, has_news, pace = secrets.token_hex(16), {}, asyncio.Event(), {}
    line = Line(room, room.lender, times, key)
    device = {"id": "GPU-0", "model": "simulated", "memory": 24 * 10**9, "free_memory": 23 * 10**9, "utilization": 90}
    about = {"name": f"w{number}", "kind": "gpu", "build": BUILD.model_dump(), "isolation": "none", "disk": 10**12}

    def enter(task_id, stage, **more):
        tasks[task_id] = {"id": task_id, "stage": stage, **more}
        has_news.set()

    async def run(task_id):
        until, step, count = time.monotonic() + job_s * random.uniform(0.5, 1.5), 0, 0
        while time.monotonic() < until:
            await asyncio.sleep(pace["news_s"])
            steps = range(step, step := step + round(5 * pace["news_s"]))
            values = {"loss": random.random(), "samples": 256, "seconds": 0.2, "lr": 3e-4}
            records = [{"run": "run", "step": step, "values": {"step": step, **values}} for step in steps]
            news = {"number": (count := count + 1), "log": f"step {step}  loss 1.234\n", "records": records}
            await line.ask("a worker's log and metrics", "POST", f"/api/v1/tasks/{task_id}/news", news)
        await line.ask("a worker's results", "PUT", f"/api/v1/tasks/{task_id}/outputs", {"tree": tree})
        enter(task_id, "ended", ending={"how": "finished", "code": 0})

    async def report():
        while True:
            has_news.clear()
            said = {**about, "devices": [device], "tasks": list(tasks.values())}
            pace.update(await line.ask("a worker's report", "PUT", "/api/v1/worker", said))
            timer = asyncio.get_running_loop().call_later(pace["beat_s"], has_news.set)
            await has_news.wait()
            timer.cancel()

    async def obey():
        seen, running = "", set()
        while True:
            orders = await line.ask(None, "GET", f"/api/v1/worker/orders?wait=25&seen={seen}")
            seen, wanted = orders["version"], {order["id"]: order for order in orders["tasks"]}
            for task_id in tasks.keys() - wanted.keys():
                del tasks[task_id]
            for task_id, order in wanted.items():
                if task_id not in tasks:
                    enter(task_id, "ready")
                elif order["go"] and tasks[task_id]["stage"] == "ready":
                    enter(task_id, "running")
                    running.add(asyncio.create_task(run(task_id)))
            for ended in [task for task in running if task.done()]:
                running.remove(ended)
                ended.result()

    await asyncio.sleep(random.uniform(0, 10))
    await asyncio.gather(report(), obey())


async def member(room, token, times, work, pause_s):
    """It submits a job, and looks at the room."""
    line, job = Line(room, token, times), None
    while True:
        await asyncio.sleep(random.uniform(0, 2 * pause_s))
        new = {"key": secrets.token_hex(8), "name": "job", "user": "someone", "work": work}
        job, earlier = (await line.ask("submit", "POST", "/api/v1/jobs", new))["id"], job
        await line.ask("list jobs", "GET", "/api/v1/jobs")
        for what in ("", "/logs", "/metrics") if earlier else ():
            await line.ask("one job, its log or its metrics", "GET", f"/api/v1/jobs/{earlier}{what}")
        await line.ask("the floor: /health", "GET", "/health")
        if random.random() < 0.1:
            await line.ask("list all workers", "GET", "/api/v1/workers")


def add_past(made, job_id, count):
    """Copies of a real job, each with its task, a log and 100 steps of metrics."""
    engine = tables.open_database(made.home)
    with engine.begin() as db:
        job = dict(db.execute(tables.Job.__table__.select().where(tables.Job.id == job_id)).one()._mapping)
        for number in range(2, count + 2):
            own = {"number": number, "id": f"{number:08x}", "key": f"{number:08x}", "state": "done", "served": 1.0}
            db.execute(insert(tables.Job), {**job, **own, "outputs": [job["work"]["code"]]})
            task = {"id": own["id"], "node": 0, "worker_id": "w", "worker_name": "w", "devices": ["0"], "secret": ""}
            task["device_kind"] = "gpu"
            db.execute(
                insert(tables.Task),
                {**task, "job_number": number, "token_id": job["token_id"], "is_open": False, "started": 1},
            )
            db.execute(insert(tables.Log), {"job_number": number, "text": "a line of the log\n" * 100})
            steps = [{"job_number": number, "run": "r", "step": step, "values": {"loss": 1.0}} for step in range(100)]
            db.execute(insert(tables.Metric), steps)
    engine.dispose()
    return job["work"]


def load(args):
    with pool() as (made, room):
        (first := room.pool.submit("true")).cancel()
        made.kill()
        work, times = add_past(made, first.id, args.past_jobs), defaultdict(list)
        made.up()
        tokens = [
            room.submitter,
            *(made.admin.create_token(str(index), "submitter", room.name).token for index in range(9)),
        ]

        async def run():
            line = Line(room, room.submitter, defaultdict(list))
            for _ in range(args.workers + 50):  # So that every worker is busy, and a queue stands.
                new = {"key": secrets.token_hex(8), "name": "job", "user": "someone", "work": work}
                await line.ask(None, "POST", "/api/v1/jobs", new)
            workers = [worker(room, times, index, work["code"], args.job_s) for index in range(args.workers)]
            members = [member(room, token, times, work, len(tokens) * args.job_s / args.workers) for token in tokens]
            everyone = asyncio.gather(*workers, *members)
            await asyncio.wait([everyone], timeout=30)
            began, cpu = time.monotonic(), sum(made.itself.cpu_times()[:2])
            await asyncio.wait([everyone], timeout=args.seconds)
            if everyone.done():
                everyone.result()
            everyone.add_done_callback(lambda future: future.exception())
            return began, (sum(made.itself.cpu_times()[:2]) - cpu) / args.seconds

        began, cpu = asyncio.run(run())
        measured = {
            label: [1000 * seconds for at, seconds in pairs if at > began] for label, pairs in times.items() if label
        }
        measured["all"] = [time_ms for label, each in measured.items() if "floor" not in label for time_ms in each]
        busy = sum(listed.state == "working" for listed in room.pool.workers())
        print(f"{args.workers} workers ({busy} at work), {args.past_jobs:,} past jobs, {args.seconds} s")
        print("| Request | Count | Median, ms | 99th percentile, ms |\n| --- | --- | --- | --- |")
        for label, each in filter(lambda item: item[1], measured.items()):
            slowest = sorted(each)[math.ceil(0.99 * len(each)) - 1]
            print(f"| {label} | {len(each):,} | {median(each):.0f} | {slowest:.0f} |")
        print(f"The server's peak memory: {peak_mb(made.process):.0f} MB; its share of a core: {cpu:.0%}\n")


def measure(*command):
    """Its seconds and its peak memory."""
    began, process, peak = (
        time.monotonic(),
        psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL),
        0,
    )
    while process.poll() is None:
        peak = peak_mb(process) if process.memory_info().rss else peak
        time.sleep(0.05)
    assert process.returncode == 0
    return time.monotonic() - began, peak


def upload(args):
    print("| Upload | Seconds | The floor: hash, copy and sync, s | Client's peak, MB | Server's peak, MB |")
    print("| --- | --- | --- | --- | --- |")
    for megabytes in (args.upload_mb // 10, args.upload_mb):
        with pool() as (made, room), tempfile.NamedTemporaryFile() as file:
            for _ in range(megabytes):
                file.write(os.urandom(10**6))
            os.fsync(file.fileno())
            floor_s, _ = measure(
                "sh", "-c", 'openssl sha256 "$0" && cp "$0" "$0.copy" && sync "$0.copy" && rm "$0.copy"', file.name
            )
            seconds, peak = measure(*DTF, "submit", *room.flags, "--data", file.name, "true")
            print(f"| {megabytes:,} MB | {seconds:.1f} | {floor_s:.1f} | {peak:.0f} | {peak_mb(made.process):.0f} |")


def first_step(args):
    Path("train.py").write_text(FIRST_STEP)
    with pool() as (_, room), room.worker("warm"):
        commands = {"dtf submit": ["submit", *room.flags, "-f", "train.py"], "dtf launch": ["launch", "train.py"]}
        seconds = {name: [] for name in commands}
        for _ in range(args.repeats + 1):
            for name, words in commands.items():
                began, done = time.time(), subprocess.run([*DTF, *words], capture_output=True, text=True, check=True)
                seconds[name].append(float(done.stdout.partition("stepped at")[2].split()[0]) - began)
    for name, each in seconds.items():
        print(f"From `{name}` to the first step: {spread(each[1:], 2)} s")


if __name__ == "__main__":
    parts = {"load": load, "upload": upload, "first-step": first_step}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--workers", type=int, default=500)
    parser.add_argument("--past-jobs", type=int, default=10_000)
    parser.add_argument("--job-s", type=float, default=120, help="how long a simulated job runs, on average")
    parser.add_argument("--seconds", type=int, default=120, help="of the load, after 30 in which it builds up")
    parser.add_argument("--upload-mb", type=int, default=2000)
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for part in [parts[arguments.only]] if arguments.only else parts.values():
            part(arguments)
