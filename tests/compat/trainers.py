"""One step of SGD on one fixed batch, by each trainer's own idiom. Only the first lines know of dtf."""

import os
import sys

import torch
from torch import nn

if "init" in sys.argv:
    import dtf

    dtf.init()

X, Y = torch.arange(16.0).view(4, 4) / 16, torch.arange(4.0).view(4, 1)
ROWS = [{"x": x, "labels": y} for x, y in zip(X, Y, strict=True)]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4, 1))

    def forward(self, x, labels):
        return {"loss": (x @ self.weight - labels).square().mean()}


def plain(net):
    net(X, Y)["loss"].backward()
    torch.optim.SGD(net.parameters(), 0.1).step()


def trainer(net):
    from transformers import Trainer, TrainingArguments

    from dtf.compat.transformers import HistoryCallback

    options = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "logging_steps": 1, "save_strategy": "no"}
    settings = TrainingArguments("out", max_steps=1, per_device_train_batch_size=2, **options)
    Trainer(net, settings, train_dataset=ROWS, callbacks=[HistoryCallback()]).train()


def accelerate(net):
    from accelerate import Accelerator

    accelerator = Accelerator()
    net, optimizer, loader = accelerator.prepare(
        net, torch.optim.SGD(net.parameters(), 0.1), torch.utils.data.DataLoader(ROWS, 2)
    )
    for batch in loader:
        accelerator.backward(net(**batch)["loss"])
        optimizer.step()


def lightning(net):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.net(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    (module := Module()).net = net
    options = {"max_epochs": 1, "logger": False, "enable_checkpointing": False}
    lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", **options).fit(
        module, torch.utils.data.DataLoader(ROWS, 2)
    )


def deepspeed(net):
    import deepspeed

    config = {
        "train_batch_size": 4,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": 2},
        "zero_allow_untested_optimizer": True,
    }
    engine, _, loader, _ = deepspeed.initialize(
        model=net, optimizer=torch.optim.SGD(net.parameters(), 0.1), training_data=ROWS, config=config
    )
    for batch in loader:
        engine.backward(engine(**batch)["loss"])
        engine.step()


ours, expected = Net(), Net()
globals()[sys.argv[1]](ours)
plain(expected)
torch.testing.assert_close(ours.weight, expected.weight)
print(f"\nrank {os.environ['RANK']} of {torch.distributed.get_world_size()} agrees")
