"""For how long a checkpoint of 1 GB pauses training: dtf, `torch.save`, and distributed checkpoint's `async_save`.

The pause lasts until every rank could go on. The ranks then stand idle until the checkpoint has been written.
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from common import header, rotated, row, spread
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict

import dtf
from dtf.examples.transformer import GPT, SIZES

TITLES = {
    "dtf": "dtf",
    "torch.save": "`torch.save` on rank 0, with no sync to disk",
    "async_save": "`async_save`",
    "kept": "`async_save`, with a stager that keeps its memory",
}


def measure(folder, repeats):
    """For each contender, each save's seconds of pause and until it is written. And the bytes of the state."""
    world = dtf.init()
    net = GPT(SIZES["gpt2"]).to(world.device)
    optimizer = torch.optim.AdamW(net.parameters(), fused=True)
    net(*torch.zeros(2, 1, 8, dtype=torch.long, device=world.device)).backward()
    optimizer.step()
    optimizer.zero_grad()
    checkpointer, on_host = (
        dtf.Checkpointer(net, optimizer, directory=folder / "run", keep=1),
        dist.new_group(backend="gloo"),
    )
    on_gpu = world.device.type == "cuda"
    stager = DefaultStager(StagingOptions(on_gpu, False, use_async_staging=False, use_non_blocking_copy=on_gpu))

    def save(name, step):
        """Returns what waits for the rest."""
        if name == "dtf":
            checkpointer.save(step)
            return checkpointer.wait
        if name == "torch.save":
            if world.rank == 0:
                torch.save([net.state_dict(), optimizer.state_dict()], folder / "peer" / "state.pt")
            return lambda: None
        state = dict(zip(("model", "optimizer"), get_state_dict(net, optimizer), strict=True))
        options = {"async_stager": stager} if name == "kept" else {}
        return dcp.async_save(state, checkpoint_id=folder / "peer", process_group=on_host, **options).result

    found = {name: [] for name in TITLES}
    for step in range(1, 2 + repeats):
        for name in rotated(TITLES, step):
            if world.rank == 0:
                shutil.rmtree(folder / "peer", ignore_errors=True)
                (folder / "peer").mkdir()
            dtf.barrier()
            started = time.perf_counter()
            wait = save(name, step)
            pause_s = time.perf_counter() - started
            wait()
            found[name].append([dtf.all_reduce(seconds, "max") for seconds in (pause_s, time.perf_counter() - started)])
    return found, 3 * sum(parameter.nbytes for parameter in net.parameters())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=min(torch.cuda.device_count(), 2) or 2)
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        found, size = dtf.spawn(measure, Path(folder), args.repeats, n=args.ranks)
    print(f"{size / 1e9:.2f} GB on {args.ranks} rank(s), {args.repeats} saves after the first")
    header("", "Pause, s", "dtf's pause beside it", "The first pause, s", "Until written, s")
    for name, (first, *later) in found.items():
        ratios = (ours[0] / theirs[0] for ours, theirs in zip(found["dtf"][1:], later, strict=True))
        pauses, totals = zip(*later, strict=True)
        row(TITLES[name], spread(pauses, 3), spread(ratios, 3) * (name != "dtf"), f"{first[0]:.2f}", spread(totals, 2))


if __name__ == "__main__":
    main()
