import pytest
import torch
from torchmetrics.regression import NormalizedRootMeanSquaredError

from shoal import ShoalError
from shoal.trainer.model.metrics import Metrics


def test_a_metric_that_torchmetrics_cannot_merge_is_named():
    metrics = Metrics({"error": NormalizedRootMeanSquaredError()}, torch.device("cpu"))
    metrics.update((torch.tensor([2.0, 4.0]), torch.tensor([1.0, 3.0])))
    task = metrics.pack()
    assert metrics.merge([task] * 2) == {"error": 0.5}
    with pytest.raises(ShoalError, match="'error' from more than two tasks"):
        metrics.merge([task] * 3)
