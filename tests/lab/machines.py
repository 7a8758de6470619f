"""One job on several test hosts, each with a launcher of its own, and the harm that can come to them."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import safetensors.torch
import torch

from tests.lab.commands import DTF, dtf, script, wait_until
from tests.lab.models import metrics

#: It trains until there is a file `enough`, or for a number of steps as fast as it can.
TRAINING = """
    import os, pathlib, socket, sys, time
    pathlib.Path(f"pid-{socket.gethostname()}").write_text(str(os.getpid()))
    import torch, torch.nn.functional as F, dtf
    from tests.lab.models import noisy_net, points

    layout, directory, *steps = sys.argv[1:]
    torch.set_default_dtype(torch.float64)
    world = dtf.init()
    model = dtf.DistributedModel(noisy_net(), layout)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.001)
    options = {"batch_size": 12, "micro_batch_size": 4, "checkpoint_every": None if steps else 5}
    run = dtf.Run(points(48), model, optimizer, steps=10**6, directory=directory, **options)
    for step in run:
        for x, y in step:
            step.backward(F.cross_entropy(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
        if step.number + 1 == int(steps[0]) if steps else os.path.exists("enough"):
            run.stop()
        if not steps and world.rank == 0:
            with open("steps", "a") as file:
                print(step.number, world.size, socket.gethostname(), file=file)
            time.sleep(0.05)
    dtf.save(model, f"{'unbroken' if steps else 'broken'}.safetensors")
"""


#: Else a host's only rank would get more than each of several, and round differently.
_ONE_THREAD = ["env", "OMP_NUM_THREADS=1"]


class Machines:
    def __init__(self, words, layout, directory):
        self._command = [*DTF, "launch", *map(str, words), script(TRAINING), layout, directory]
        self.layout, self.launchers = layout, {}

    def start(self, *hosts, under=()):
        for host in hosts:
            with Path(f"{host.name}.log").open("a") as log:
                streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                self.launchers[host] = subprocess.Popen(
                    [*host.prefix(), *_ONE_THREAD, *under, *self._command], **streams
                )

    def launcher(self, host):
        wait_until(psutil.Process(self.launchers[host].pid).children)
        return host.child(self.launchers[host])

    def signal_rank(self, host, name):
        """Returns whether there was one."""
        return host.run("sh", "-c", 'kill -s "$1" "$(cat "$2")"', "sh", name, f"pid-{host.name}").returncode == 0

    @contextmanager
    def frozen(self, host):
        """Its launcher, but not its ranks."""
        self.launcher(host).suspend()
        nsenter = psutil.Process(self.launchers[host].pid)  # It stops with its child, and takes it along again.
        wait_until(lambda: nsenter.status() == psutil.STATUS_STOPPED)
        try:
            yield
        finally:
            nsenter.resume()

    @contextmanager
    def cut_off(self, host):
        """Its packets vanish, both ways, while its link seems to be up."""
        chains = "".join(
            f"chain {hook} {{ type filter hook {hook} priority 0; {key} wire0 drop; }}; "
            for hook, key in (("input", "iifname"), ("postrouting", "oifname"))
        )
        with host.changed(f"nft 'table inet cut {{ {chains} }}'", "nft delete table inet cut"):
            yield

    @contextmanager
    def switched_off(self, host):
        with self.cut_off(host):
            self._kill(host)
            host.sh("rm -rf /dev/shm/*")
            yield

    def _kill(self, host):
        with suppress(psutil.NoSuchProcess):
            for process in psutil.Process(self.launchers[host].pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.launchers.pop(host).wait()

    def steps(self):
        """Each that was taken, in order: its number, the number of ranks, and rank 0's host."""
        lines = Path("steps").read_text().splitlines(keepends=True) if Path("steps").exists() else []
        rows = [line.split() for line in lines if line[-1] == "\n"]
        return [(int(step), int(size), host) for step, size, host in rows]

    def first(self):
        return next(host for host in self.launchers if host.name == self.steps()[-1][2])

    def await_steps(self, size=None, count=3):
        """Returns the first of them."""
        before = len(self.steps())

        def taken():
            assert all(launcher.poll() is None for launcher in self.launchers.values()), "a launcher has ended"
            return [step for step, ranks, _ in self.steps()[before:] if size in (None, ranks)]

        wait_until(lambda: len(taken()) >= count)
        return taken()[0]

    def await_end(self, host):
        code = self.launchers[host].wait(90)
        del self.launchers[host]
        return code

    def finish(self):
        Path("enough").touch()
        assert {self.await_end(host) for host in list(self.launchers)} == {0}

    def said(self, host):
        return Path(f"{host.name}.log").read_text()

    def assert_as_unbroken(self, ranks=1, tolerance=1e-9, losses_in="run", on=()):
        """That has `ranks` here, or one on each host of `on`. Returns the greatest difference in a weight."""
        command = [*_ONE_THREAD, sys.executable, "script.py", self.layout, "unbroken", self.steps()[-1][0] + 1]
        with ThreadPoolExecutor() as threads:
            flags = on and ["--nnodes", len(on), "-ppn", 1, "--master-addr", on[0].name]
            runs = list(threads.map(lambda host: host.dtf("launch", *flags, *command), on))
        for done in runs or [dtf("launch", "-n", ranks, *command)]:
            assert done.returncode == 0, done.stderr
        found, expected = (safetensors.torch.load_file(f"{name}.safetensors") for name in ("broken", "unbroken"))
        torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)
        if losses_in:
            losses = ([[row["step"], row["loss"]] for row in metrics(name)] for name in (losses_in, "unbroken"))
            torch.testing.assert_close(*losses, rtol=0, atol=tolerance)
        return max((found[name] - expected[name]).abs().max().item() for name in found)


@contextmanager
def machines(*words, layout="data", directory="run"):
    made = Machines(words, layout, directory)
    try:
        yield made
    finally:
        for host in list(made.launchers):
            made._kill(host)
        for log in sorted(Path().glob("*.log")):
            print(f"{log}:\n{log.read_text()[-6000:]}", file=sys.stderr)
