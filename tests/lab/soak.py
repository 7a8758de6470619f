"""A long run of a tiny model, with all that a step can do, which watches its own process."""

import time

import psutil
import torch
import torch.nn.functional as F

import dtf


def soak(directory, steps, marks):
    """On each rank. By step: the seconds so far, the resident bytes and the open files."""
    dtf.init()
    data = torch.utils.data.TensorDataset(torch.randn(1000, 8), torch.randn(1000, 1))
    model, seen, process = dtf.DistributedModel(torch.nn.Linear(8, 1)), {}, psutil.Process()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    started = time.perf_counter()
    run = dtf.Run(data, model, optimizer, steps=steps, batch_size=16, checkpoint_every=200, directory=directory)
    for step in run:
        step.forward_backward(lambda output, batch: F.mse_loss(output, batch[1]))
        optimizer.step()
        optimizer.zero_grad()
        if step.number % 500 == 0:
            step.log(held_out=run.evaluate(data.tensors[0][:64], lambda output, _: output.mean()))
        if step.number + 1 in marks:
            run._manager.wait()
            seen[step.number + 1] = time.perf_counter() - started, process.memory_info().rss, process.num_fds()
    return seen
