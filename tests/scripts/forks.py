"""Forks children of every kind in a loop, a step_fn or a hook, and prints what came of the job."""

import multiprocessing
import os
import signal
import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader

import shoal

where, batches = sys.argv[1], []
model = nn.ModuleDict({"dense": nn.Linear(1, 1, bias=False), "table": shoal.Embedding(1)})
nn.init.zeros_(model.dense.weight)
context = multiprocessing.get_context("fork")


def meddle():
    model.dense.weight.data += 100
    try:
        model.table(torch.tensor([1]))
    except shoal.ShoalError:
        return
    sys.exit("a child has used its parent's lanes")


def fork():
    before = model.dense.weight.item()
    assert len(list(DataLoader(range(4), num_workers=2, multiprocessing_context=context))) == 4
    with context.Pool(2) as pool:
        assert pool.map(abs, [-1, -2]) == [1, 2]
    (child := context.Process(target=meddle)).start()
    child.join()
    assert (child.exitcode, model.dense.weight.item()) == (0, before)
    if not (pid := os.fork()):
        time.sleep(30)  # which only a lost signal lets it finish
        os._exit(0)
    os.kill(pid, signal.SIGTERM)
    assert os.waitstatus_to_exitcode(os.wait4(pid, 0)[1]) == -signal.SIGTERM
    if not (pid := os.fork()):
        sys.exit(7)  # which unwinds the child's copy of the loop
    assert os.waitstatus_to_exitcode(os.wait4(pid, 0)[1]) == 7


def step_fn(model, batch):
    batches.append(batch)
    if where != "hook" and len(batches) % 2:
        fork()
    return -model.dense(batch).sum()


class Forking(shoal.Callback):
    def on_train_epoch_end(self):
        fork()


trainer = shoal.Trainer(model, torch.optim.SGD(model.parameters(), 1.0), step_fn=step_fn)
data = DataLoader(torch.ones(2, 1))
if where == "loop":
    for batch in trainer.batches(data, max_epochs=2):
        step_fn(model, batch).backward()
        trainer.step()
else:
    trainer.fit(data, max_epochs=2, callbacks=[Forking()] * (where == "hook"))
print(f"{len(batches)} batches, {trainer.global_step} steps, weight {model.dense.weight.item():g}")
