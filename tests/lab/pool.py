"""A real pool's processes, and a worker that only talks."""

import json
import secrets
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil

import dtf
from dtf.pool import transfer
from dtf.pool.client.admin import Admin
from dtf.pool.connection import Connection
from dtf.pool.protocol.base import WORKER_HEADER
from dtf.pool.protocol.workers import Build, Device, News, Orders, Outputs, Report, TaskReport
from dtf.pool.trees import Packer
from tests.lab.commands import DTF, free_port, wait_until
from tests.lab.hosts import require

SOURCE = str(Path(dtf.__file__).parents[1])
BUILD = Build(python="3.11", torch="2.13.0", dtf=dtf.__version__)


def cuda_driver(code=0):
    """A stand-in whose cuInit returns `code`. Returns the folder for LD_LIBRARY_PATH."""
    require("gcc")
    source = f"int cuInit(int flags) {{ return {code}; }}".encode()
    subprocess.run(["gcc", "-shared", "-xc", "-", "-o", "bin/libcuda.so.1"], input=source, check=True)
    return str(Path("bin").absolute())


class Program:
    """A dtf command in the background, here or on a test host, whose output goes to a file."""

    def __init__(self, folder, *words, host=None, env=None):
        self.home, self._words, self._host, self._env = folder, [*map(str, words)], host, env
        self._output = folder.with_suffix(".out")

    def start(self, until):
        seen = self.output.count(until)
        with self._output.open("a") as output:
            prefix = self._host.prefix("/") if self._host else []
            command = [*prefix, *DTF, *self._words, "--data", str(self.home)]
            self.process = subprocess.Popen(command, stdout=output, stderr=output, cwd="/", env=self._env)
        wait_until(lambda: self.output.count(until) > seen or self.process.poll() is not None)
        assert self.process.poll() is None, self.output
        return self

    @property
    def output(self):
        return self._output.read_text() if self._output.exists() else ""

    @property
    def itself(self):
        return self._host.child(self.process) if self._host else psutil.Process(self.process.pid)

    def kill(self):
        if self.process.poll() is None:
            self.itself.kill()
        self.process.wait()


class Server(Program):
    def up(self):
        self.start("The pool is at")
        self.url = (self.home / "address").read_text().strip()
        return self

    @property
    def admin(self):
        return Admin(None, None, self.home)

    def room(self, name=None):
        name = name or secrets.token_hex(4)
        if self._host is None:
            return Room(self, self.url, self.admin.create_room(name).model_dump())
        done = self._host.dtf("room", "create", name, "--json", "--data", self.home)
        assert done.returncode == 0, done.stderr
        return Room(self, self.url, json.loads(done.stdout))


class Room:
    def __init__(self, server, url, invitation):
        self.server, self.url, self.name = server, url, invitation["room"]
        self.lender, self.submitter = invitation["worker_token"], invitation["submit_token"]

    @property
    def pool(self):
        return dtf.Pool(self.url, self.submitter)

    @property
    def flags(self):
        return ["--server", self.url, "-rt", self.submitter]

    @contextmanager
    def worker(self, name, *flags, devices="cpu", home=None, **options):
        if "--isolation" not in flags:
            require("bwrap")
        with tempfile.TemporaryDirectory(prefix="dtf-lender-") as folder:
            words = ["worker", "--server", self.url, "--room_token", self.lender, "--name", name, "--devices", devices]
            worker = Program(home or Path(folder, "worker"), *words, *flags, **options).start("Ctrl-C takes it back")
            try:
                yield worker
            except BaseException:
                print(worker.output)
                raise
            finally:
                worker.kill()

    def ask(self, method, path, token=None, **options):
        headers = {"Authorization": f"Bearer {token or self.submitter}", **options.pop("headers", {})}
        return httpx.request(
            method, f"{self.url}/api/v1{path}", headers=headers, trust_env=False, timeout=60, **options
        )


@contextmanager
def server(*flags, home=None, **options):
    with tempfile.TemporaryDirectory(prefix="dtf-pool-") as folder:
        made = Server(home or Path(folder, "server"), "server", "--port", free_port(), *flags, **options).up()
        try:
            yield made
        except BaseException:
            print(made.output[-5000:])
            raise
        finally:
            made.kill()


#: For a server with a Talker, which sends no beats and must not count as lost on a busy machine.
PATIENT = ("--worker-timeout", 600)


class Talker:
    """A worker that runs nothing, and says what the test tells it to."""

    def __init__(self, room, name="talker", devices=1, token=None):
        self.key = secrets.token_hex(16)
        self.connection = Connection(room.url, token or room.lender, {WORKER_HEADER: self.key})
        lent = [Device(id=f"GPU-{index}", model="T", memory=10**10, free_memory=10**10) for index in range(devices)]
        self.report = Report(name=name, kind="gpu", build=BUILD, isolation="none", devices=lent, disk=10**12)
        self.number = 0
        self.say()

    def say(self, order=None, stage="ended", **more):
        self.report.tasks = [TaskReport(id=order.id, stage=stage, **more)] if order else self.report.tasks
        self.connection.send("PUT", "/worker", self.report)

    def orders(self):
        return self.connection.ask(Orders, "GET", "/worker/orders").tasks

    def take(self):
        wait_until(lambda: self.say() or self.orders())
        order = self.orders()[0]
        self.say(order, "running")
        return order

    def tell(self, order, log="", steps=()):
        self.number += 1
        records = [{"run": "r", "step": step, "values": {"step": step, "loss": 1 / (step + 1)}} for step in steps]
        self.connection.send("POST", f"/tasks/{order.id}/news", News(number=self.number, log=log, records=records))

    def write(self, order, files):
        with tempfile.TemporaryDirectory() as folder:
            paths = {name: Path(folder, str(index)) for index, name in enumerate(files)}
            for name, path in paths.items():
                path.write_bytes(files[name])
            tree = transfer.upload(self.connection, Packer(), paths, lambda *_: None)
        self.connection.send("PUT", f"/tasks/{order.id}/outputs", Outputs(tree=tree))
        return tree

    def finish(self, order):
        self.say(order, ending={"how": "finished", "code": 0})
