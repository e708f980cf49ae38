import pytest
import torch
from torch.utils.data import DataLoader

import shoal
from tests.support.small import adding, total

pytestmark = pytest.mark.usefixtures("forked_roles")


class Steps(shoal.Callback):
    def __init__(self):
        self.validated = []

    def on_validation_end(self, trainer):
        self.validated.append(trainer.global_step)


@pytest.mark.parametrize(
    "mode", [{}, {"mode": "sync", "batches_per_step": 1}], ids=["async", "sync"]
)
def test_it_feeds_early_stopping_and_the_best_checkpoint(mode):
    def step_fn(model, batch):
        return -model[0] if model.training else (model[0] - 6).abs()

    trainer, data = adding(step_fn=step_fn, **mode), DataLoader(range(100))
    callbacks = [
        steps := Steps(),
        shoal.EarlyStopping("val_loss", patience=2),
        shoal.ModelCheckpoint(monitor="val_loss"),
    ]
    result = trainer.fit(
        data, max_epochs=1, validation=DataLoader([0]), val_check_interval=3, callbacks=callbacks
    )
    assert steps.validated == [3, 6, 9, 12] and total(trainer) == 12
    assert (result.stop_reason, result.best_path.name) == ("should_stop", "checkpoint-00000006")


def test_with_a_table_and_at_the_ends_of_epochs_too():
    table, ids, losses = shoal.Embedding(1, init_std=0), DataLoader([7] * 5), {}

    class Losses(shoal.Callback):
        def on_validation_end(self, trainer):
            losses[trainer.global_step] = trainer.callback_metrics["val_loss"]

    trainer = shoal.Trainer(
        table, torch.optim.SGD(table.parameters(), 1), step_fn=lambda m, b: m(b).sum()
    )
    trainer.fit(ids, max_epochs=2, validation=ids, val_check_interval=4, callbacks=Losses())
    assert losses == {4: -4, 5: -5, 8: -8, 10: -10}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"val_check_interval": 0.5, "validation": DataLoader([0])}, "in steps"),
        ({"val_check_interval": 2}, "validation="),
    ],
)
def test_it_needs_whole_steps_and_data(options, message):
    with pytest.raises(shoal.ShoalError, match=message):
        adding().fit(DataLoader([0]), max_epochs=1, **options)
