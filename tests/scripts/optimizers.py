"""Trains some tensors with each optimizer, and saves what torch itself makes of them."""

import json
import sys
from pathlib import Path

import torch
from gates import wait_at
from own_optimizer import Normalized
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader

import shoal

STEPS = 30
KINDS = [kind for kind in vars(torch.optim).values() if isinstance(kind, type)]
KINDS = [kind for kind in KINDS if kind.__name__ not in ("Optimizer", "LBFGS")] + [Normalized]
options = json.loads(sys.argv[1])
folder = Path(options["folder"])


def build():
    torch.manual_seed(0)
    shapes = [(130, 131), (3, 5)]  # the first has more than one block
    model = nn.ModuleDict(
        {k.__name__: nn.ParameterList(torch.randn(s) / 4 for s in shapes) for k in KINDS}
    )
    optimizers = [kind(model[kind.__name__].parameters(), lr=0.01) for kind in KINDS]
    return model, optimizers, [torch.optim.lr_scheduler.StepLR(o, 12, 0.5) for o in optimizers]


def loss_of(model, step):
    """Its gradient stays clear of zero, where a sign is a toss."""
    noise, total = torch.Generator().manual_seed(step), 0
    for name, weights in model.named_parameters():
        if name.startswith("SparseAdam"):
            weights = nn.functional.embedding(torch.tensor([step % 3]), weights, sparse=True)
        size = 1 + torch.rand(weights.shape, generator=noise)
        sign = torch.randint(2, weights.shape, generator=noise) * 2 - 1
        # Muon rounds its input to bfloat16, which would magnify the last bit of a weight.
        total += (size * sign * weights + 0.05 * weights.square() * ("Muon" not in name)).sum()
    return total


model, optimizers, schedulers = build()
for step in range(STEPS):
    model.zero_grad()
    loss_of(model, step).backward()
    for each in (*optimizers, *schedulers):
        each.step()
save_file(model.state_dict(), folder / "torch.safetensors")

model, optimizers, schedulers = build()
trainer = shoal.Trainer(
    model,
    optimizers,
    scheduler=schedulers,
    scheduler_interval="step",
    mode="sync",
    batches_per_step=1,
)
for step in trainer.batches(DataLoader(range(STEPS), batch_size=None), max_epochs=1):
    if step in options.get("gates", ()):
        wait_at(folder, step)
    loss_of(model, step).backward()
    trainer.step()
