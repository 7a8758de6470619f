"""Real processes that have only a control plane, and so start by the hundred. They count its messages in a step."""

import multiprocessing
import os
import random
import tempfile
from collections import Counter
from contextlib import closing
from functools import partial

from dtf.metrics.history import MetricsRecorder
from dtf.parallel.ddp.reduction import Summary, merge_summaries
from dtf.rpc import control, relays, tree
from dtf.rpc.connection import Connection, allow_connections, frame
from dtf.rpc.listener import Listener
from dtf.train.grad_accumulator import _add_weights, _Weights
from tests.lab.ranks import alone

_STEPS = 3
#: As many as Llama-3-8B has.
_PARAMETERS = 291


def on_control_plane(size, fn, *, fan_out=None, per_machine=8, timeout_s=120):
    """Each rank's result of `fn(job)`, or its error as text, or None if it died. All are on loopback.

    `fan_out` may be a list, with each rank's own setting.
    """

    def rank_main(rank, listener, result):
        if fan_out:
            os.environ[relays.FAN_OUT] = str(fan_out[rank] if isinstance(fan_out, list) else fan_out)
        relays.machine_of = lambda *_: str(rank // per_machine)
        try:
            if rank == 0:
                with closing(listener):
                    control.host(listener, size, timeout_s)
            else:
                control.join(listener.endpoint, rank, size, timeout_s)
            result.send(fn(control.current()))
        except Exception as error:
            result.send(f"{type(error).__name__}: {error}")

    def run_all():
        allow_connections(4 * size)
        context, started = multiprocessing.get_context("fork"), []
        with closing(Listener(["127.0.0.1"])) as listener:
            for rank in range(size):
                reader, writer = context.Pipe(duplex=False)
                started.append((context.Process(target=rank_main, args=(rank, listener, writer)), reader))
                started[-1][0].start()
                writer.close()
        return [_result_of(*pair) for pair in started]

    return alone(run_all, timeout_s=2 * timeout_s)


def _result_of(process, reader):
    try:
        return reader.recv()
    except EOFError:
        return None
    finally:
        process.join()


def busiest(size, **options):
    """The most messages, and the most bytes, that any process sends and receives in a step."""
    with tempfile.TemporaryDirectory() as folder:
        counts = on_control_plane(size, partial(_count_steps, folder), **options)
    assert all(isinstance(found, Counter) for found in counts), counts
    return [max(found[name] for found in counts) / _STEPS for name in ("messages", "bytes")]


def _count_steps(folder, job):
    """A step sends what `Run`'s does. Its weights, masks and metrics differ on every rank, which is the worst case."""
    recorder, draw, counts = MetricsRecorder(folder, None, []), random.Random(job.rank), Counter()
    write, receive = Connection.write, Connection.receive

    def counted_write(connection, framed):
        counts.update(messages=1, bytes=len(framed))
        write(connection, framed)

    def counted_receive(connection, timeout_s):
        message, blob = receive(connection, timeout_s)
        counts.update(messages=1, bytes=len(frame(message, blob)))
        return message, blob

    control._NOTICE_EVERY_S = 60  # Hundreds of processes on a few cores are all late.
    job.gather_and_broadcast("the start")
    Connection.write, Connection.receive = counted_write, counted_receive
    for step in range(_STEPS):
        report = [0, 2**31, f"{draw.getrandbits(_PARAMETERS):x}", 2**31]
        weights = _Weights(float(draw.randrange(8192)), False, [1.0], 0, draw.random(), False)
        own = Summary([(tree.only(job.rank), [report])], [1.0], [1.0], weights)
        merge = partial(merge_summaries, _add_weights)
        job.reduce_and_broadcast(f"step {step}", own, merge, lambda found: [found.groups[0][1][0].mask, found.value])
        recorder.log_step(step, [(name, draw.random(), 1) for name in ("loss", "tokens", "wait_seconds")])
        job.gather_and_broadcast(f"the end of step {step}", [False, 0], lambda _: [False, 0, None, False])
    Connection.write, Connection.receive = write, receive
    job.gather_and_broadcast("the end")
    recorder.close()
    return counts
