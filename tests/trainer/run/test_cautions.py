import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader

import shoal

pytestmark = pytest.mark.usefixtures("forked_roles")


def train(model, rate=lambda _: 1, interval="epoch"):
    optimizer = torch.optim.SGD(model.parameters())
    scheduling = {"scheduler": LambdaLR(optimizer, rate), "scheduler_interval": interval}
    trainer = shoal.Trainer(model, optimizer, step_fn=lambda m, b: m(b).sum(), **scheduling)
    trainer.fit(DataLoader(torch.rand(8, 1), 2), max_epochs=2)


@pytest.mark.parametrize(
    ("rate", "interval", "warnings"),
    [(lambda n: n / 9, "epoch", 1), (lambda n: n / 9, "step", 0), (lambda n: n < 3, "step", 1)],
)
def test_an_epoch_with_no_rate_is_warned_of(rate, interval, warnings, caplog):
    train(nn.Linear(1, 1), rate, interval)
    assert caplog.text.count("scheduler_interval") == warnings


def test_eval_mode_is_warned_of_unless_it_is_a_choice_for_some_layers(caplog):
    train(nn.Linear(1, 1).eval())
    train(nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1).eval()))
    assert "eval mode" not in caplog.text
    train(nn.Sequential(nn.Linear(1, 1), nn.Dropout()).eval())
    assert caplog.text.count("eval mode") == 1
