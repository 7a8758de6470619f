"""What the compression benchmarks train, and who trains it: dtf with a codec, or torch's DDP with a hook."""

import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import dtf
from dtf.examples import mnist, text
from dtf.examples.transformer import GPT, SIZES, Config

GPTS = {"tiny": SIZES["tiny"], "3M": Config(layers=4, heads=4, width=256, context=64)}


class CNN(nn.Sequential):
    def __init__(self):
        first, second = ([nn.Conv2d(*sizes, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)] for sizes in ((1, 16), (16, 32)))
        super().__init__(*first, *second, nn.Flatten(), nn.Linear(32 * 49, 128), nn.ReLU(), nn.Linear(128, 10))

    def forward(self, images, labels=None):
        logits = super().forward(images.view(-1, 1, 28, 28) / 255)
        return logits if labels is None else F.cross_entropy(logits, labels)


class MLP(nn.Sequential):
    """As little arithmetic for each weight as a model can have, so that a link is the limit."""

    def __init__(self):
        hidden = (layer for _ in range(15) for layer in (nn.ReLU(), nn.Linear(512, 512)))
        super().__init__(nn.Linear(784, 512), *hidden, nn.Linear(512, 10))

    def forward(self, images, labels):
        return F.cross_entropy(super().forward(images.flatten(1) / 255), labels)


@functools.cache
def data(model):
    """Training and held-out pairs of tensors."""
    if model not in GPTS:
        images, labels = mnist.read(mnist.FASHION)
        return (images[:-10_000], labels[:-10_000]), (images[-10_000:], labels[-10_000:])
    return tuple(part.tensors for part in text.windows(text.read([]), GPTS[model].context))


@dataclass
class Trainer:
    """`contender` is "ddp", "ddp:fp16", "ddp:powersgd:RANK", or "dtf" and a codec, such as "dtf:int8" or "dtf:True".

    Or "alone", which sends nothing. All see the same batches, and start from the same weights.
    """

    contender: str
    model: str
    batch_size: int
    lr: float
    seed: int = 0

    def __post_init__(self):
        self.world = dtf.init(seed=self.seed)
        self.net = (GPT(GPTS[self.model]) if self.model in GPTS else {"cnn": CNN, "mlp": MLP}[self.model]()).to(
            self.world.device
        )
        self.optimizer = torch.optim.AdamW(self.net.parameters(), self.lr, (0.9, 0.95), weight_decay=0.01, fused=True)
        if self.model == "mlp":
            self.optimizer = torch.optim.SGD(self.net.parameters(), self.lr)
        self.draws = torch.Generator().manual_seed(self.seed)
        tool, codec, rank = [*self.contender.split(":"), None, None][:3]
        if tool == "dtf":
            codec = dtf.PowerSGD(int(rank)) if rank else True if codec == "True" else codec
            self.wrapped = dtf.DistributedModel(self.net, gradient_compression=codec)
            self.wrapped.attach(self.optimizer)
            self.clip = self.wrapped.clip_grad_norm_
            return
        self.wrapped, self.clip = self.net, functools.partial(nn.utils.clip_grad_norm_, list(self.net.parameters()))
        if tool == "alone":
            return
        # With several buckets, PowerSGD's hook starts collectives from Gloo's threads in any order, and hangs.
        options = {"bucket_cap_mb": 1024} if rank else {}
        self.wrapped = DistributedDataParallel(self.net, gradient_as_bucket_view=True, **options)
        if codec == "fp16":
            self.wrapped.register_comm_hook(None, default_hooks.fp16_compress_hook)
        elif rank:
            state = powerSGD_hook.PowerSGDState(None, int(rank), start_powerSGD_iter=2)
            self.wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)

    def step(self, lr_factor=1.0):
        inputs, targets = data(self.model)[0]
        chosen = torch.randint(len(inputs), (self.batch_size,), generator=self.draws)
        chosen = chosen[self.world.rank :: self.world.size]
        self.optimizer.param_groups[0]["lr"] = self.lr * lr_factor
        self.wrapped(inputs[chosen].to(self.world.device), targets[chosen].to(self.world.device)).backward()
        if self.model != "mlp":
            self.clip(1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    @torch.no_grad()
    def held_out(self, every=1):
        """The loss and the accuracy on one in `every` held-out samples."""
        inputs, targets = (
            tensor[::every][self.world.rank :: self.world.size].to(self.world.device) for tensor in data(self.model)[1]
        )
        totals = torch.zeros(3, device=self.world.device)
        for x, y in zip(inputs.split(64), targets.long().split(64), strict=True):
            logits, y = self.net(x).flatten(0, -2), y.flatten()
            loss, right = F.cross_entropy(logits, y, reduction="sum"), (logits.argmax(1) == y).sum()
            totals += torch.stack([loss, right, right.new_tensor(len(y))])
        loss, right, count = dtf.all_reduce(totals).tolist()
        return loss / count, right / count


def best_rate(loss_at, rate):
    """Double or halve `rate` until both neighbours are worse. Returns it, and the losses of all that were tried."""
    losses = {}
    while True:
        losses |= {lr: loss_at(lr) for lr in (rate, rate / 2, rate * 2) if lr not in losses}
        if (best := min(losses, key=losses.get)) == rate:
            return rate, dict(sorted(losses.items()))
        rate = best
