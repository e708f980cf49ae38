"""Global zero comes late to its fit, as when it first opens a run of an experiment tracker."""

import sys
from pathlib import Path

import torch
from gates import wait_at
from torch.utils.data import DataLoader

import shoal


class Report(shoal.Callback):
    def on_train_epoch_end(self):
        print(f"the hook ran with opened={opened}", flush=True)


model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
trainer = shoal.Trainer(model, optimizer, step_fn=lambda model, rows: model(rows).sum())
if opened := trainer.is_global_zero:
    wait_at(Path(sys.argv[1]), "tracker")
trainer.fit(DataLoader(torch.ones(4, 1)), max_epochs=2, callbacks=[Report()])
