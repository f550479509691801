"""The models that the tests of `Elastic` train, and what plain PyTorch makes of them."""

import copy
import multiprocessing
import runpy
from types import SimpleNamespace

import torch
from support.commands import ROOT
from torch import nn

SAMPLES = 101


def prepare_worker():
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)


def example(name):
    return SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / f"{name}.py")))


def numbered(length=SAMPLES, dtype=torch.float64):
    """Samples of (number, x, y)."""
    source = torch.Generator().manual_seed(1)
    x, y = (torch.randn(length, width, generator=source, dtype=dtype) for width in (4, 2))
    return torch.utils.data.TensorDataset(torch.arange(length), x, y)


def mlp(seed=0, width=8, activation=nn.Tanh):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, width), activation(), nn.Linear(width, 2)).double()


def adam_with_schedule(model):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.9)


def loss_of(model, x, y):
    return (model(x) - y).square().mean()


def replay(batches, dataset=None):
    """What plain PyTorch makes of these batches, each in one piece."""
    model, dataset = mlp(), dataset or numbered()
    optimizer, scheduler = adam_with_schedule(model)
    for numbers in batches:
        optimizer.zero_grad()
        loss_of(model, *dataset[numbers][1:]).backward()
        optimizer.step()
        scheduler.step()
    return outcome(model, optimizer)


def outcome(model, optimizer):
    """As NumPy arrays, since tensors would travel as descriptors of a process that is gone."""
    found = {f"model {name}": value for name, value in model.state_dict().items()}
    for number, state in optimizer.state_dict()["state"].items():
        found |= {f"moment {number} {name}": value for name, value in state.items()}
    found["lr"] = torch.tensor(optimizer.param_groups[0]["lr"], dtype=torch.float64)
    return {name: copy.deepcopy(value.cpu().numpy()) for name, value in found.items()}


def assert_same(found, expected, tolerance=0.0):
    assert found.keys() == expected.keys()
    for name in expected:
        torch.testing.assert_close(
            found[name],
            expected[name],
            rtol=tolerance,
            atol=tolerance,
            msg=lambda text, name=name: f"{name}: {text}",
        )


def flip_last_byte(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)
    return bytes(content)
