import os
import threading
from pathlib import Path

import pytest

import dtf
from tests.lab.commands import is_running, wait_until

pytestmark = pytest.mark.slow


def test_a_closure_runs_on_every_rank_and_gives_rank_0s_result(capfd):
    offset = 10

    def work(scale):
        import torch

        print("rank", dtf.init().rank)
        return {"total": dtf.all_reduce(torch.tensor([scale * dtf.init().rank + offset])), "rank": dtf.init().rank}

    result = dtf.spawn(work, 3, n=2)
    assert (result["total"].tolist(), result["rank"]) == ([23], 0)
    assert sorted(capfd.readouterr().out.splitlines()) == ["rank 0", "rank 1"]


def test_errors():
    with pytest.raises(dtf.DtfError, match=r"(?s)Rank 1 .*test_spawn.py.*ZeroDivisionError"):
        dtf.spawn(lambda: 1 / (int(os.environ["RANK"]) - 1))
    with pytest.raises(dtf.DtfError, match="result is a object"):
        dtf.spawn(object, n=1)
    with pytest.raises(dtf.DtfError, match="cannot be sent"):
        dtf.spawn(print, threading.Lock())


def test_in_a_notebook_an_interrupt_stops_the_ranks_and_not_the_kernel():
    client = pytest.importorskip("jupyter_client.manager")
    kernel, notebook = client.start_new_kernel(cwd=Path.cwd())

    def run(code, meanwhile=lambda: None):
        shown = []
        threading.Thread(target=meanwhile).start()
        reply = notebook.execute_interactive(code, timeout=120, output_hook=lambda m: shown.append(m["content"]))
        return reply["content"].get("ename"), "".join(content.get("text", "") for content in shown)

    def interrupt():
        wait_until(lambda: len(list(Path().glob("pid-*"))) == 2)
        kernel.interrupt_kernel()

    try:
        run("import dtf, os, time\ndef wait():\n    open(f'pid-{os.getpid()}', 'w').close()\n    time.sleep(600)")
        assert run("dtf.spawn(wait, n=2)", interrupt)[0] == "KeyboardInterrupt"
        assert not any(is_running(int(path.name[4:])) for path in Path().glob("pid-*"))
        assert run("print(dtf.spawn(lambda: print('hi') or 42, n=1))") == (None, "hi\n42\n")
    finally:
        notebook.stop_channels()
        kernel.shutdown_kernel(now=True)
