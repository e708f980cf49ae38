"""The smallest job there is, for tests that train in their own process."""

from pathlib import Path

import torch
from torch import nn

import shoal


def decode(lines):
    return torch.tensor([float(line) for line in lines])


def numbers(text="1\n2\n3\n4\n5\n6\n", **options):
    Path("numbers.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
    return shoal.Dataset("numbers.txt", **{"batch_size": 2, "decode": decode} | options)


def adding(**options):
    """A trainer whose one weight becomes the sum of all that it trains on."""
    model = nn.ParameterList([torch.zeros(())])
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    options.setdefault("step_fn", lambda model, batch: -model[0] * batch.sum())
    return shoal.Trainer(model, optimizer, **options)


def total(trainer):
    return trainer.model[0].item()
