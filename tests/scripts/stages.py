"""Trains a head, then all of the model in two fits, and then tunes it on other data, twice.

Its argument is JSON. In stage N it stands still at the gate N, if that is among the `gates`.
"""

import hashlib
import json
import os
import sys
from pathlib import Path

import torch
from gates import wait_at
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import shoal

options = json.loads(sys.argv[1])
folder, seen = Path(options["folder"]), []
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))
first, second = (TensorDataset(x, x.sum(1, keepdim=True)) for x in torch.randn(2, 96, 4))


def fit(stage, optimizer, data, epochs, scheduler=None):
    def step_fn(model, batch):
        if stage in options.get("gates", ()) and trainer.global_step >= 7:
            wait_at(folder, stage)
        return nn.functional.mse_loss(model(batch[0]), batch[1])

    trainer = shoal.Trainer(
        model,
        optimizer,
        step_fn=step_fn,
        scheduler=scheduler,
        mode="sync",
        batches_per_step=2,
        gradient_clip_val=1,
        gradient_clip_scope="step",
    )
    result = trainer.fit(data, max_epochs=epochs, validation=DataLoader(second, 32))
    values = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
    seen.append([result.steps, result.metrics, hashlib.sha256(values).hexdigest()])


fit(1, torch.optim.SGD(model[3].parameters(), 0.05), DataLoader(first, 8, shuffle=True), 2)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
for epochs in (1, 3):
    fit(2, optimizer, DataLoader(first, 8, shuffle=True), epochs, scheduler)
sampler = WeightedRandomSampler(torch.rand(96), 96)
fit(3, optimizer, DataLoader(second, 8, sampler=sampler), 2)
fit(4, torch.optim.Adam(model.parameters(), 0.01), DataLoader(second, 8, sampler=sampler), 1)
(folder / f"result.{os.getpid()}").write_text(json.dumps(seen))
