"""Trains a small network on scikit-learn's handwritten digits.

    pip install scikit-learn
    shoal run --trainers 2 --pservers 2 examples/digits.py

The data is E. Alpaydin and C. Kaynak's, from the UCI Machine Learning Repository.
"""

import argparse
import fcntl
from pathlib import Path

import fsspec
import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

import shoal


def write_parts(rows, folder, parts=4):
    """Only the first trainer writes: the job may see no half file, and none that changes."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for number, part in enumerate(np.array_split(rows, parts)):
            if not (path := folder / f"part-{number}.txt").exists():
                np.savetxt(folder / ".draft", part, fmt="%d")
                (folder / ".draft").replace(path)


def upload_parts(rows, url, parts=4):
    """An object appears whole, and it does no harm if another trainer puts the same."""
    for number, part in enumerate(np.array_split(rows, parts)):
        with fsspec.open(f"{url}/part-{number}.txt", "wb") as file:
            np.savetxt(file, part, fmt="%d")


def decode(lines):
    rows = torch.tensor([[int(value) for value in line.split()] for line in lines])
    return rows[:, :64] / 16, rows[:, 64]


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument(
    "--data", default="shoal-runs/digits-data", help="a folder or URL to write it to"
)
parser.add_argument("--epochs", type=int, default=20)
args = parser.parse_args()

digits = load_digits()
rows = np.column_stack([digits.data, digits.target]).astype(int)
held_out = np.arange(len(rows)) % 5 == 0
if "://" in args.data:
    upload_parts(rows[~held_out], args.data)
else:
    write_parts(rows[~held_out], Path(args.data))

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
data = shoal.Dataset(args.data, format="lines", batch_size=32, decode=decode, shuffle=True)
trainer = shoal.Trainer(model, optimizer, loss=nn.functional.cross_entropy)
trainer.fit(data, max_epochs=args.epochs)

if trainer.is_global_zero:
    test = torch.from_numpy(rows[held_out])
    accuracy = (model(test[:, :64] / 16).argmax(1) == test[:, 64]).float().mean()
    print(f"test accuracy {accuracy:.4f}")
