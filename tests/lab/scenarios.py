"""Training scripts drawn from a seed: a model, a loss, an optimizer and a loop, for dtf and for plain PyTorch."""

import random
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset

import dtf
from tests.lab.optimizers import MyMuon, Scion

WORDS, WIDTH, BLOCKS, STEPS, CLIP = 12, 8, 4, 4, 0.3
LAYOUTS = [
    {"data": 1},
    *({kind: size} for kind in ("data", "sharded") for size in (2, 3)),
    *({kind: 2} for kind in ("tensor", "pipeline", "context")),
    {"data": 2, "sharded": 2},
    {"sharded": 2, "tensor": 2},
    {"sharded": 2, "pipeline": 2},
    {"data": 2, "context": 2},
]
OPTIMIZERS = {
    "adamw": lambda parameters: torch.optim.AdamW(parameters, lr=0.02, eps=1e-4),
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.1),
    "lbfgs": lambda parameters: torch.optim.LBFGS(parameters, max_iter=2, line_search_fn="strong_wolfe"),
    "elementwise": MyMuon,
    "orthogonal": Scion,
}
#: Where blocks leave their auxiliary losses.
AUXILIARY = []


@dataclass
class Scenario:
    seed: int
    embedding: str
    #: The block that is frozen at first, and how it is thawed, in step 1.
    frozen: int | None
    thaw: str | None
    #: A block that only some samples go through.
    skipped: int | None
    checkpointing: str | None
    loss: str
    optimizer: str
    has_scheduler: bool
    clipping: str | None
    loop: str
    is_stream: bool
    samples: int
    batch_size: int
    micro_batch_size: int | None
    #: Each launch's layout, and the steps that are done when it ends.
    launches: list


def draw(seed):
    generator = random.Random(seed)
    pick = generator.choice
    optimizer, loop = pick([*OPTIMIZERS, "adamw", "sgd"]), pick(["forward_backward", "inner", "plain"])
    loss = pick(["tokens", "tokens", "weighted", "samples", "penalty", "auxiliary"])
    frozen, is_lbfgs = pick([None, *range(BLOCKS)]), optimizer == "lbfgs"
    if loss == "penalty" and loop == "forward_backward":
        loop = "inner"
    # Reentrant checkpoints work in plain PyTorch neither with autograd.grad nor with results that leave by a list.
    checkpointing = pick([None, None, "plain", *([] if loss in ("penalty", "auxiliary") else ["reentrant"])])
    layouts = [layout for layout in LAYOUTS if loop == "forward_backward" or "pipeline" not in layout]
    batch_size = generator.randint(2, 7)
    return Scenario(
        seed=seed,
        embedding=pick(["tied", "untied", "untied", "max_norm"]),
        frozen=frozen,
        thaw=None if frozen is None else pick([None, "requires_grad", *([] if is_lbfgs else ["new group"])]),
        skipped=pick([None, None, *range(BLOCKS)]),
        checkpointing=checkpointing,
        loss=loss,
        optimizer=optimizer,
        has_scheduler=pick([False, True]),
        clipping=None if is_lbfgs else pick([None, "dtf", "torch"]),
        loop=loop,
        is_stream=pick([False, True]),
        samples=(STEPS - 1) * batch_size + generator.randint(1, batch_size),
        batch_size=batch_size,
        micro_batch_size=pick([None, 1, 2, 3]),
        launches=[(pick(layouts), end) for end in [*pick([[], [1], [2], [3]]), STEPS]],
    )


class Block(nn.Module):
    def __init__(self, has_auxiliary_loss):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.has_auxiliary_loss = has_auxiliary_loss

    def forward(self, x):
        y = self.down(self.up(x).tanh())
        if self.has_auxiliary_loss and self.training:
            AUXILIARY.append(y[:, :1].square().mean(-1))
        return y


class Net(nn.Module):
    def __init__(self, scenario):
        super().__init__()
        torch.manual_seed(scenario.seed)
        self.scenario = scenario
        self.embedding = nn.Embedding(WORDS, WIDTH, max_norm=2.0 if scenario.embedding == "max_norm" else None)
        is_auxiliary = [scenario.loss == "auxiliary" and number != scenario.skipped for number in range(BLOCKS)]
        self.blocks = nn.ModuleList(map(Block, is_auxiliary))
        self.head, self.unused = nn.Linear(WIDTH, WORDS, bias=False), nn.LayerNorm(WIDTH)
        if scenario.embedding == "tied":
            self.head.weight = self.embedding.weight
        if scenario.frozen is not None:
            self.blocks[scenario.frozen].requires_grad_(False)

    def forward(self, tokens, features, wanted, **_):
        AUXILIARY.clear()
        x = self.embedding(tokens) + features
        for number, block in enumerate(self.blocks):
            if number != self.scenario.skipped:
                x = self.through(block, x)
            elif wanted.any():
                x = torch.where(wanted[:, None, None], self.through(block, x), x)
        return self.head(x)

    def through(self, block, x):
        how = self.scenario.checkpointing
        return checkpoint(block, x, use_reentrant=how == "reentrant") if how else block(x)


def samples_of(scenario):
    generator = torch.Generator().manual_seed(scenario.seed)
    lengths = torch.randint(4, 10, (scenario.samples,), generator=generator).tolist()
    return [
        {
            "tokens": torch.randint(1, WORDS, (length,), generator=generator),
            "features": torch.randn(length, WIDTH, generator=generator),
            "labels": torch.randint(1, WORDS, (length,), generator=generator),
            "wanted": torch.rand((), generator=generator) < 0.3,
        }
        for length in lengths
    ]


def collate(rows):
    def padded(key, value=0):
        return nn.utils.rnn.pad_sequence([row[key] for row in rows], True, value)

    wanted = torch.stack([row["wanted"] for row in rows])
    # Padding repeats a sample's own token, since max_norm changes every row that is looked up.
    tokens = torch.where(padded("tokens") == 0, padded("tokens")[:, :1], padded("tokens"))
    return {"tokens": tokens, "features": padded("features"), "labels": padded("labels", -100), "wanted": wanted}


class Samples(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def loss_of(scenario, logits, batch):
    labels, mask = batch["labels"], batch["labels"] != -100
    if scenario.loss in ("tokens", "weighted"):
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())
    losses = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none") + sum(AUXILIARY) * mask
    if scenario.loss == "penalty":
        (slope,) = torch.autograd.grad(losses.sum(), batch["features"], create_graph=True)
        losses = losses + slope.square().sum(-1)
    return (losses.sum(1) / mask.sum(1)).mean()


def forward(scenario, model, batch):
    batch["features"].requires_grad_(scenario.loss == "penalty")
    return loss_of(scenario, model(**batch), batch)


class Script:
    """What the loops have in common."""

    def __init__(self, scenario, layout):
        self.scenario = scenario
        self.model = dtf.DistributedModel(Net(scenario), layout) if layout else Net(scenario)
        is_late = scenario.thaw == "new group"
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad or not is_late]
        self.optimizer = OPTIMIZERS[scenario.optimizer](parameters)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.8) if scenario.has_scheduler else None
        rows = samples_of(scenario)
        self.data = Samples(rows) if scenario.is_stream else rows
        self.loader = DataLoader(self.data, scenario.batch_size, collate_fn=collate)

    def take_step(self, number, backward, clip=lambda: None):
        scenario, optimizer = self.scenario, self.optimizer
        if scenario.thaw and number == 1:
            block = self.model.blocks[scenario.frozen].requires_grad_(True)
            if scenario.thaw == "new group":
                optimizer.add_param_group({"params": list(block.parameters()), "lr": 0.01})

        def closure():
            optimizer.zero_grad()
            return backward()

        if scenario.optimizer == "lbfgs":
            optimizer.step(closure)
        else:
            closure()
            clip_grad_norm_(self.model.parameters(), CLIP) if scenario.clipping == "torch" else clip()
            optimizer.step()
        if self.scheduler:
            self.scheduler.step()
        Path("stepped").touch()

    def take_plain_step(self, number, batch, clip):
        def backward():
            (loss := forward(self.scenario, self.model, batch)).backward()
            return loss

        self.take_step(number, backward, clip if self.scenario.clipping else lambda: None)


def plainly(scenario):
    script = Script(scenario, None)
    for number, batch in enumerate(script.loader):
        script.take_plain_step(number, batch, lambda: clip_grad_norm_(script.model.parameters(), CLIP))
    return script.model.state_dict()


def with_dtf(scenario, layout, end):
    """One launch, which resumes the one before it."""
    script = Script(scenario, layout)
    (in_a_plain_loop if scenario.loop == "plain" else in_a_run)(script, end)
    return script.model.state_dict()


def in_a_plain_loop(script, end):
    model, loader = script.model, script.model.shard(script.loader)
    checkpointer = dtf.Checkpointer(
        model, script.optimizer, script.scheduler, directory="run", state={"loader": loader}
    )
    for number, batch in enumerate(loader, checkpointer.resume()):
        script.take_plain_step(number, batch, lambda: model.clip_grad_norm_(CLIP))
        if number + 1 == end:
            checkpointer.save(end)
            break
        checkpointer.after_step(number + 1)
    checkpointer.wait()


def in_a_run(script, end):
    scenario, model = script.scenario, script.model
    weight = (lambda batch: (batch["labels"] != -100).sum()) if scenario.loss == "weighted" else None
    settings = {"batch_size": scenario.batch_size, "micro_batch_size": scenario.micro_batch_size, "shuffle": False}
    settings |= {"clip_norm": CLIP if scenario.clipping == "dtf" else None, "collate_fn": collate, "directory": "run"}
    for step in dtf.Run(script.data, model, script.optimizer, script.scheduler, steps=end, **settings):

        def backward(step=step):
            if scenario.loop == "forward_backward":
                step.forward_backward(lambda *given: loss_of(scenario, *given), weight=weight)
            else:
                for batch in step:
                    step.backward(forward(scenario, model, batch), weight and weight(batch))

        script.take_step(step.number, backward)
