"""A LightningModule finds the eights among scikit-learn's digits, which are a tenth of them.

    pip install lightning
    shoal run --trainers 2 examples/unbalanced.py

The data is E. Alpaydin and C. Kaynak's, from the UCI Machine Learning Repository.
"""

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler
from torchmetrics.classification import BinaryF1Score

import shoal


class Eights(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 1), nn.Flatten(0))
        self.f1 = BinaryF1Score()

    def training_step(self, batch, batch_idx):
        images, labels = batch
        return nn.functional.binary_cross_entropy_with_logits(self.layers(images), labels.float())

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        self.f1.update(self.layers(images).sigmoid(), labels)
        self.log("val_f1", self.f1)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)]


torch.manual_seed(0)
digits = load_digits()
images, labels = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target == 8).long()
held_out = torch.arange(len(labels)) % 5 == 0
train, validation = (TensorDataset(images[rows], labels[rows]) for rows in (~held_out, held_out))
# Each class is drawn as often as the other.
sampler = WeightedRandomSampler(1 / labels.bincount()[labels[~held_out]], len(train))
train, validation = (
    DataLoader(train, 32, sampler=sampler, num_workers=2),
    DataLoader(validation, 64),
)
model = Eights()

trainer = shoal.Trainer.from_lightning(model)
trainer.fit(train, validation=validation, max_epochs=5)

if trainer.is_global_zero:
    print(f"F1 score {trainer.callback_metrics['val_f1']:.4f}")
