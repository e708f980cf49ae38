import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import BinaryAccuracy, MulticlassCalibrationError
from torchmetrics.regression import NormalizedRootMeanSquaredError

from shoal import ShoalError, Trainer
from shoal.trainer.model.metrics import Metrics


def test_a_metric_that_torchmetrics_cannot_merge_is_named():
    metrics = Metrics({"error": NormalizedRootMeanSquaredError()}, torch.device("cpu"))
    metrics.update((torch.tensor([2.0, 4.0]), torch.tensor([1.0, 3.0])))
    task = metrics.pack()
    assert metrics.merge([task] * 2, {}) == {"error": 0.5}
    with pytest.raises(ShoalError, match="'error' from more than two tasks"):
        metrics.merge([task] * 3, {})


@pytest.mark.parametrize(
    ("loss", "metric", "logits", "labels", "expected"),
    [
        (nn.BCEWithLogitsLoss(), BinaryAccuracy(), [0.2, -3.0], [1.0, 0.0], 1),
        (nn.BCELoss(), BinaryAccuracy(), [0.2, 0.9], [0.0, 1.0], 1),
        (nn.CrossEntropyLoss(), MulticlassCalibrationError(2), [[0.9, 0.9]], [0], 0.5),
    ],
)
def test_logits_that_look_like_probabilities_are_not_taken_for_them(
    loss, metric, logits, labels, expected
):
    model = nn.PReLU(init=1)
    trainer = Trainer(model, torch.optim.SGD(model.parameters()), loss=loss, metrics={"m": metric})
    data = DataLoader(TensorDataset(torch.tensor(logits), torch.tensor(labels)))
    assert trainer.validate(data)["val_m"] == expected
