"""The threads that serve a rank's tensors end before Python does."""

import itertools
import threading

import dtf
from dtf.checkpoint.shares import transport
from tests.lab.ranks import on_ranks


def test_no_daemon_thread_holds_tensors_and_a_caller_that_stops_reading_keeps_no_thread():
    """A daemon thread that frees a tensor while Python exits aborts the process."""

    def job():
        dtf.init()
        before = set(threading.enumerate())
        with transport.serving(lambda _: itertools.repeat(bytes(1 << 20))) as address:
            download = transport.Download(address, "this host", None)
            download.read_into(bytearray(10))
            threads = set(threading.enumerate()) - before
        assert [thread.daemon for thread in threads] == [False, False]
        for thread in threads:
            thread.join()

    on_ranks(2, job)
