"""A script whose first batch touches no row, its second one, and each further one 20,000 new rows."""

import torch
from torch.utils.data import DataLoader

import shoal

model = torch.nn.ModuleDict({"clicks": shoal.Embedding(64, init_std=0)})


def step_fn(model, batch):
    count = 20_000 if batch >= 2 else batch
    return -model["clicks"](torch.arange(count) + 20_000 * batch).sum()


optimizer = torch.optim.SGD(model.parameters(), 1.0)
shoal.Trainer(model, optimizer, step_fn=step_fn).fit(DataLoader(range(42), None), max_epochs=1)
