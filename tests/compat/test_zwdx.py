"""The adapter's own decisions. tests/pool/test_hosts.py trains with it."""

import gc
import inspect

import pytest
import torch
from torch import nn

from dtf.compat.optimizer_spec import optimizer_spec_of
from dtf.compat.zwdx import ZWDX
from dtf.compat.zwdx_ranks import Program
from dtf.errors import UsageError
from tests.lab.pool import server

pytestmark = pytest.mark.slow


def net():
    return nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2))


def names_in(optimizer, model):
    names = {parameter: name for name, parameter in model.named_parameters()}
    return [(group["lr"], [names[parameter] for parameter in group["params"]]) for group in optimizer.param_groups]


GROUPS = {
    "all": lambda net: net.parameters(),
    "the last layer": lambda net: net[3].parameters(),
    "no decay": lambda net: [{"params": [p for p in net.parameters() if p.ndim == n], "lr": n} for n in (1, 2)],
    "a middle layer": lambda net: [{"params": net[2].parameters(), "lr": 5}, {"params": net[1].parameters()}],
}


@pytest.mark.parametrize("built_on", ["the model", "another", "one that is gone"])
@pytest.mark.parametrize("groups", GROUPS)
def test_an_optimizers_groups_are_kept_or_it_is_an_error(groups, built_on):
    model, target = net(), net()
    source = model if built_on == "the model" else net()
    optimizer = torch.optim.AdamW(GROUPS[groups](source), lr=0.5, betas=(0.5, 0.6))
    expected = names_in(optimizer, source)
    if built_on == "one that is gone":
        del source
        gc.collect()
        if groups == "a middle layer":
            with pytest.raises(UsageError, match="Build it on the model that you submit"):
                optimizer_spec_of(optimizer, model)
            return
    rebuilt = optimizer_spec_of(optimizer, model).build(target)
    assert names_in(rebuilt, target) == expected and rebuilt.param_groups[0]["betas"] == (0.5, 0.6)


def test_an_optimizers_state_goes_along():
    model, target = net(), net()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    torch.testing.assert_close(
        optimizer_spec_of(optimizer, model).build(target).state_dict()["state"], optimizer.state_dict()["state"]
    )


@pytest.mark.parametrize(
    ("signature", "epochs", "expected"),
    [
        ("model, loader, optim, eval_func, rank, world_size, epochs=3, reporter=None", None, "mloerw3R"),
        ("model, loader, optimizer, eval_func, rank, world_size, epochs=3, reporter=None", 7, "mloerw7R"),
        ("model, loader, rank, world_size, optim, eval_func, reporter", None, "mlrwoeR"),
        ("net, batches, opt, test, me, everyone", None, "mloerw"),
        ("model, loader, optimizer, eval_func, rank, world_size, reporter=None", 7, "epochs"),
        ("model, loader, optim, **more", None, "mlo"),
    ],
)
def test_train_functions_of_any_spelling(signature, epochs, expected):
    function = eval(f"lambda {signature}: None")
    order = Program("data", optimizer_spec_of(None, net()), lambda rank, size: None, function, None, None, epochs)
    if expected == "epochs":
        with pytest.raises(UsageError, match="epochs"):
            order.check()
        return
    args, kwargs = order.arguments(list("mloerw"), "R")
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    assert "".join(str(value) for value in bound.arguments.values() if not isinstance(value, dict)) == expected


def test_a_loader_that_downloads_is_told_about_data(monkeypatch):
    names = {"__name__": "__main__"}
    exec("def load(rank, size): __import__('urllib.request').request.urlopen('http://data.invalid/mnist')", names)
    exec("def train(model, loader, optim, eval_func, rank, world_size): pass", names)
    with server() as made, (room := made.room()).worker("w"):
        monkeypatch.setenv("DTF_TOKEN", room.submitter)
        zwdx = ZWDX(room.url)
        result = zwdx.submit_job(model=net(), data_loader_func=names["load"], train_func=names["train"])
        assert result["status"] == "failed" and "--data" in result["results"]["failure_reason"]
        with pytest.raises(RuntimeError, match=r"\(failed\) has left no model"):
            zwdx.get_trained_model(result["job_id"], net())
