"""Fits a line to the Boston housing data, with momentum and a rate for each parameter.

    python examples/housing.py PATH/housing.data

The file has 506 rows of 13 features and a price. The first 404 train and the rest test. The data is
D. Harrison and D. L. Rubinfeld's (1978), from the UCI Machine Learning Repository.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

import shoal

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("data", type=Path, help="the path of housing.data")
parser.add_argument("--epochs", type=int, default=100)
args = parser.parse_args()
if not args.data.is_file():
    parser.error(f"there is no file {str(args.data)!r}")

rows = torch.from_numpy(np.loadtxt(args.data, np.float32, encoding="utf-8-sig"))
split = len(rows) * 4 // 5
features, prices = rows[:, :13], rows[:, 13:]
features = (features - features[:split].mean(0)) / features[:split].std(0)

torch.manual_seed(0)
model = torch.nn.Linear(13, 1)
rates = [{"params": [model.weight], "lr": 1e-3}, {"params": [model.bias], "lr": 2e-3}]
optimizer = torch.optim.SGD(rates, momentum=0.9)
data = DataLoader(TensorDataset(features[:split], prices[:split]), batch_size=32, shuffle=True)
test = DataLoader(TensorDataset(features[split:], prices[split:]), batch_size=128)


class Report(shoal.Callback):
    def on_validation_end(self, trainer):
        mse = trainer.callback_metrics["val_loss"]
        print(f"after {trainer.current_epoch + 1} epochs: MSE {mse:.2f} on the test rows")


trainer = shoal.Trainer(model, optimizer, loss=mse_loss)
trainer.fit(
    data, max_epochs=args.epochs, validation=test, val_every_n_epochs=10, callbacks=Report()
)

if trainer.is_global_zero:
    with torch.no_grad():
        print(f"training MSE {mse_loss(model(features[:split]), prices[:split]):.2f}")
        print(f"test MSE {mse_loss(model(features[split:]), prices[split:]):.2f}")
