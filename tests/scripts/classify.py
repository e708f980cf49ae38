"""A script that validates with torchmetrics. Its one argument is a folder."""

import json
import os
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils.data import DataLoader
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC

import shoal


def make():
    """The records are sorted by label, so that no task's AUC says anything of the whole."""
    torch.manual_seed(0)
    inputs = torch.randn(1003, 4)
    labels = (inputs.sum(1) + 2 * torch.randn(1003) > 0).float()
    order = labels.argsort()
    return nn.Sequential(nn.Dropout(0.5), nn.Linear(4, 1)), inputs[order], labels[order]


def collate(rows):
    """The records lie along the second axis."""
    return {"x": torch.stack([x for x, _ in rows], 1), "y": torch.stack([y for _, y in rows])}


def step_fn(model, batch):
    if not model.training and trainer.current_epoch == 1:
        (folder / f"at-validation.{os.getpid()}").touch()
        while not (folder / "open-validation").exists():
            time.sleep(0.01)
    logits = model(batch["x"].T).squeeze(1)
    trainer.log("positives", batch["y"].mean())
    return binary_cross_entropy_with_logits(logits, batch["y"]), logits.sigmoid(), batch["y"]


if __name__ == "__main__":
    folder, (model, inputs, labels) = Path(sys.argv[1]), make()
    rows = list(zip(inputs, labels, strict=True))
    trainer = shoal.Trainer(
        model,
        torch.optim.SGD(model.parameters(), 0.1),
        step_fn=step_fn,
        metrics={"accuracy": BinaryAccuracy(), "auc": BinaryAUROC()},
    )
    data = DataLoader(rows, 16, shuffle=True, collate_fn=collate)
    result = trainer.fit(data, max_epochs=2, validation=data)
    (folder / f"result.{os.getpid()}").write_text(
        json.dumps([result.metrics, trainer.validate(data)])
    )
