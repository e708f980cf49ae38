"""A LightningModule does under Shoal what it does under Lightning."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils.data import DataLoader, TensorDataset

import shoal
from tests.support.plain import assert_same

lightning = pytest.importorskip("lightning")
classification = pytest.importorskip("torchmetrics.classification")
pytestmark = [pytest.mark.usefixtures("forked_roles"), pytest.mark.filterwarnings("ignore")]

INPUTS = torch.randn(30, 3, generator=torch.Generator().manual_seed(0))
DATA = DataLoader(TensorDataset(INPUTS, (INPUTS[:, 0] * INPUTS[:, 1] > 0).float()), 8)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.scale = nn.Linear(3, 1), 1.0
        self.auc, self.f1, self.accuracy = (
            classification.BinaryAUROC(),
            classification.BinaryF1Score(),
            classification.BinaryAccuracy(),
        )

    def training_step(self, batch, batch_idx):
        logits = self.layer(batch[0])[:, 0]
        self.accuracy(logits.sigmoid(), batch[1])
        self.log("train/accuracy", self.accuracy, on_step=False, on_epoch=True)
        loss = binary_cross_entropy_with_logits(logits, batch[1])
        return {"loss": loss * self.scale * (1 + batch_idx + self.current_epoch)}

    def validation_step(self, batch, batch_idx):
        logits = self.layer(batch[0])[:, 0]
        for metric in (self.auc, self.f1):
            metric.update(logits.sigmoid(), batch[1].long())
        self.log_dict(
            {"held_out": binary_cross_entropy_with_logits(logits, batch[1]), "auc": self.auc}
        )

    def on_validation_epoch_end(self):
        self.log("f1", self.f1.compute())
        self.f1.reset()

    def on_train_epoch_end(self):
        self.scale *= 0.5

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.3, momentum=0.5)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.8)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def test_weights_and_metrics_equal_lightnings_through_a_restart():
    first = Module()
    reference = copy.deepcopy(first)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    theirs = lightning.Trainer(max_epochs=3, gradient_clip_val=0.5, accelerator="cpu", **quiet)
    theirs.fit(reference, DATA, DATA)
    for module, epochs in ((first, 1), (Module(), 3)):
        trainer = shoal.Trainer.from_lightning(module, gradient_clip_val=0.5, dir="job")
        result = trainer.fit(DATA, validation=DATA, max_epochs=epochs)
    assert_same(module, reference)
    assert module.scale == reference.scale == 1 / 8
    expected = {name: value.item() for name, value in theirs.callback_metrics.items()}
    assert len(expected) == 4 and {
        name: result.metrics[name] for name in expected
    } == pytest.approx(expected, 1e-5)
    assert copy.deepcopy(module)._trainer is None and "log" not in vars(module)


def gather(self, batch, batch_idx):
    vars(self).setdefault("outputs", []).append(batch)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"automatic_optimization": False}, "automatic_optimization = False"),
        ({"optimizer_step": lambda *_: None}, r"cannot honour Odd\.optimizer_step"),
        (
            {"configure_optimizers": lambda self: self.trainer.estimated_stepping_batches},
            "trainer.estimated_stepping_batches",
        ),
        ({"validation_step": gather}, "gathers values in self.outputs"),
        ({"validation_step": lambda self, _: self.log("top", 1.0, reduce_fx="max")}, "reduce_fx"),
        ({"on_train_epoch_end": lambda self: self.accuracy.compute()}, "one trainer's batches"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(members, message):
    with pytest.raises(shoal.ShoalError, match=message):
        shoal.Trainer.from_lightning(type("Odd", (Module,), members)()).fit(
            DATA, validation=DATA, max_epochs=1
        )
