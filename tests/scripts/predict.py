"""Scores the numbers in FOLDER/data, after a fit or from saved weights."""

import os
import signal
import sys
from pathlib import Path

import torch
from gates import wait_at
from torch import nn

import shoal


def build():
    torch.manual_seed(0)
    return nn.Sequential(shoal.Embedding(3), nn.Dropout(), nn.Linear(3, 2))


def decode(lines):
    return torch.tensor([int(line) for line in lines])


def predict_fn(model, numbers):
    if 0 not in numbers:
        wait_at(folder, "predict")
    for deadly in (folder / f"killed-{n}" for n in (300, 700, 1100) if n in numbers):
        if not deadly.exists():
            deadly.touch()
            os.kill(os.getpid(), signal.SIGKILL)
    return {"number": numbers, "scores": model(numbers), "pid": [os.getpid()] * len(numbers)}


if __name__ == "__main__":
    folder, output, model = Path(sys.argv[1]), sys.argv[2], build()
    data = shoal.Dataset(
        folder / "data", batch_size=16, decode=decode, shuffle=True, drop_last=True
    )
    if sys.argv[3:]:
        shoal.load(model, sys.argv[3])
        trainer = shoal.Trainer(model)
    else:
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        trainer = shoal.Trainer(model, optimizer, step_fn=lambda model, x: model(x).sin().sum())
        trainer.fit(data, max_steps=20)
    trainer.predict(data, output=output, predict_fn=predict_fn)
