import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import shoal

pytestmark = pytest.mark.usefixtures("forked_roles")

EPOCHS = 8


def split(rows):
    rows = torch.as_tensor(rows)
    return rows[:, :64] / 16, rows[:, 64]


def test_digits_sorted_by_label_train_as_well_as_under_a_full_shuffle():
    digits = load_digits()
    rows = np.column_stack([digits.data, digits.target]).astype(int)
    held_out = np.arange(len(rows)) % 5 == 0
    train, (inputs, labels) = rows[~held_out], split(rows[held_out])
    train = train[np.argsort(train[:, 64], kind="stable")]
    np.savetxt("sorted.txt", train, fmt="%d")

    def with_shoal(model, optimizer, seed):
        data = shoal.Dataset(
            "sorted.txt",
            batch_size=32,
            shuffle=True,
            decode=lambda lines: split(np.loadtxt(lines, int)),
        )
        trainer = shoal.Trainer(model, optimizer, loss=nn.functional.cross_entropy, seed=seed)
        trainer.fit(data, max_epochs=EPOCHS)

    def plainly(model, optimizer, seed):
        for _ in range(EPOCHS):
            for x, y in DataLoader(TensorDataset(*split(train)), 32, shuffle=True):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x), y).backward()
                optimizer.step()

    def accuracy(train_with, seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
        train_with(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), seed)
        return (model(inputs).argmax(1) == labels).float().mean().item()

    ours, theirs = (
        np.mean([accuracy(how, seed) for seed in range(5)]) for how in (with_shoal, plainly)
    )
    print(f"Shoal {ours:.4f}, plain PyTorch {theirs:.4f}")
    assert theirs > 0.95
    assert abs(ours - theirs) <= 0.01
