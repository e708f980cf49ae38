"""The trainers' scripts of `streams`."""

import sys
import time
from pathlib import Path

import torch

import shoal
from benchmarks import workloads as w


def build():
    torch.manual_seed(0)
    return torch.nn.Sequential(shoal.Embedding(w.DIM, init_std=0), w.dense_part("sparse"))


def ranges(lines):
    """A record is two numbers, and stands for the ids from one to the other."""
    return torch.cat([torch.arange(*map(int, line.split())) for line in lines])


def trainer_of(model):
    optimizer = torch.optim.Adagrad(model.parameters())
    return shoal.Trainer(model, optimizer, step_fn=lambda model, ids: -model[0](ids).sum())


def follow(folder):
    trainer_of(build()).fit(shoal.Stream(folder, batch_size=1, decode=ranges, poll_interval=1))


def run_through(folder, segments):
    """Each batch puts the next segment's file in the place of its own."""
    trainer, times = trainer_of(model := build()), Path(folder).with_name("times")
    data = shoal.Stream(folder, batch_size=1, decode=ranges, poll_interval=0.01)
    with times.open("a", buffering=1) as trace:
        for ids in trainer.batches(data, max_epochs=int(segments)):
            Path(folder, f"{trainer.current_epoch + 1}.txt").write_text("0 100\n")
            Path(folder, "_SUCCESS").touch()
            Path(folder, f"{trainer.current_epoch}.txt").unlink(missing_ok=True)
            model[0](ids).sum().backward()
            trainer.step()
            print(time.time(), file=trace)


if __name__ == "__main__":
    {"follow": follow, "run_through": run_through}[sys.argv[1]](*sys.argv[2:])
