"""A LiveModel answers from one whole checkpoint, whatever happens to the next."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import shoal
from shoal.checkpoint.listing import find_checkpoint
from shoal.checkpoint.tables import files
from shoal.trainer.run import joining
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("forked_roles")

IDS = torch.arange(40)


class Counting(nn.Module):
    """Each of its outputs is the job's step. Most of its rows never change, so it has deltas."""

    def __init__(self):
        super().__init__()
        self.rows = shoal.Embedding.from_pretrained(torch.zeros(3000, 1), freeze=False)
        self.dense, self.dropout = nn.Parameter(torch.zeros(2, 1)), nn.Dropout()

    def forward(self, ids):
        outputs = torch.cat([self.rows(ids[:20]), self.dense, self.rows(ids[20:])])
        return outputs if self.training else self.dropout(outputs)


def trainer_of(model, **options):
    optimizer = torch.optim.SGD(model.parameters(), 1)
    return shoal.Trainer(model, optimizer, step_fn=lambda model, _: -model(IDS).sum(), **options)


def train(steps, folder="job"):
    joining._fits_by_folder.clear()
    trainer_of(Counting(), dir=folder).fit(DataLoader(range(99)), max_steps=steps)


def test_no_call_mixes_two_steps_while_the_job_trains(monkeypatch):
    def ask():
        steps = []
        while not done.is_set():
            if live.step is not None:
                outputs, step = live.with_step(IDS)
                assert outputs.unique().tolist() == [step]
                steps.append(step)
                answered.add(step)
        return steps

    monkeypatch.setenv("SHOAL_PSERVERS", "2")
    monkeypatch.setenv("SHOAL_CHECKPOINT_INTERVAL", "0.05")
    done, answered, trainer = threading.Event(), set(), trainer_of(model := Counting(), dir="job")
    with (
        shoal.LiveModel(Counting(), "job", poll_interval=0.01) as live,
        ThreadPoolExecutor() as pool,
    ):
        with pytest.raises(shoal.ShoalError, match="no checkpoint yet"):
            live(IDS)
        asking = []
        try:
            for _ in trainer.batches(DataLoader(range(10**6)), max_epochs=1):
                asking = asking or [pool.submit(ask) for _ in range(2)]
                (-model(IDS).sum()).backward()
                trainer.should_stop = len(answered) > 6 or any(each.done() for each in asking)
                trainer.step()
        finally:
            done.set()
        assert all((steps := each.result()) == sorted(steps) for each in asking)
        wait_until(lambda: live.step == trainer.global_step, "the last checkpoint")


def test_it_reads_only_new_files_and_keeps_its_step_through_trouble(monkeypatch, caplog):
    def stays(message):
        assert not live.refresh() and live(IDS).unique().tolist() == [live.step] == [4]
        assert message in caplog.text

    train(2)
    live, opened, original = shoal.LiveModel(Counting(), "job", poll_interval=None), [], files._open
    train(4)
    monkeypatch.setattr(files, "_open", lambda *args: (opened.append(args[1]), original(*args))[1])
    assert (live.step, live.refresh(), live.step, live.refresh()) == (2, True, 4, False)
    assert [file.delta for file in opened] == [True]

    train(6)
    Path("job").rename("away")
    stays("Cannot read")
    Path("away").rename("job")
    (part,) = (newest := find_checkpoint(Path("job"))).glob("part-*")
    part.write_bytes(part.read_bytes()[::-1])
    stays("checksum is wrong")
    assert shoal.LiveModel(Counting(), "job").step == 4
    part.unlink()
    stays("is missing")
    shutil.rmtree(newest.parent)
    stays("has none" if not Path("job/.trained").exists() else "Cannot read")


def test_it_follows_the_last_stage_and_refuses_another_model():
    trainer = trainer_of(Counting(), dir="job")
    trainer.fit(DataLoader(range(3)), max_epochs=1)
    trainer.fit(DataLoader(range(2)), max_epochs=1)
    with shoal.LiveModel(Counting(), "job") as live:
        assert (live.step, live(IDS).unique().tolist()) == (2, [5])
    with pytest.raises(shoal.ShoalError, match="does not fit the model"):
        shoal.LiveModel(nn.Linear(1, 1), "job")


def test_it_follows_a_bucket(s3):
    bucket = s3.new_prefix()
    train(2, f"{bucket}/job")
    with shoal.LiveModel(Counting(), f"{bucket}/job", poll_interval=0.05) as live:
        assert live.step == 2
        train(3, f"{bucket}/job")
        wait_until(lambda: live(IDS).unique().tolist() == [3], "the new checkpoint")
