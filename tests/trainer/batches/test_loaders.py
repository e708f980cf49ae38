"""A DataLoader's samplers and workers."""

import os
import random
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)

import shoal
from tests.support.small import adding, total
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("forked_roles")

VALUES = torch.arange(12.0)
SYNC = {"mode": "sync", "batches_per_step": 2}


def seen(loader, *limits, **options):
    """The batches of a job that is taken to each of the limits, in steps, by a new Trainer."""
    batches = []
    for steps in limits:
        trainer = adding(**options)
        for batch in trainer.batches(loader(), max_steps=steps):
            batches.append(
                [batch.tolist(), torch.rand(()).item(), np.random.rand(), random.random()]
            )
            trainer.step()
    return batches


class Buckets:
    """Batches of 1, 2, 3 and 6 items, in an order from a generator of its own."""

    def __init__(self):
        self.generator = np.random.default_rng()

    def __len__(self):
        return 4

    def __iter__(self):
        return iter(np.split(self.generator.permutation(12), [1, 3, 6]))


def weighted():
    return WeightedRandomSampler([0] * 6 + [1] * 6, 12, generator=torch.Generator())


@pytest.mark.parametrize(
    ("options", "values"),
    [
        (lambda: {"batch_size": 3, "sampler": weighted()}, range(6, 12)),
        (lambda: {"batch_size": 3, "sampler": DistributedSampler(VALUES, 1, 0)}, range(12)),
        (lambda: {"batch_sampler": Buckets()}, range(12)),
        (
            lambda: {"batch_size": None, "sampler": BatchSampler(RandomSampler(VALUES), 3, False)},
            range(12),
        ),
    ],
    ids=["weighted", "set_epoch", "batch sampler", "unbatched"],
)
def test_a_sampler_is_drawn_for_each_epoch_from_the_seed_alone(options, values):
    def loader():
        return DataLoader(VALUES, **options())

    unbroken = seen(loader, 4, **SYNC)
    assert seen(loader, 3, 4, dir="job", **SYNC) == unbroken
    batches = [batch for batch, *_ in unbroken]
    assert batches[:4] != batches[4:] and {x for batch in batches for x in batch} == set(values)


def test_a_drawn_batch_weighs_as_its_items_and_is_listed_by_them():
    def step_fn(model, batch):
        return None if len(batch) == 1 else -model[0] * batch.mean()

    trainer = adding(step_fn=step_fn, mode="sync", batches_per_step=3)
    result = trainer.fit(DataLoader(VALUES, batch_sampler=[[7], [1, 2], [3, 4, 5]]), max_epochs=1)
    assert total(trainer) == pytest.approx(3)
    assert [skip.records for skip in result.skipped] == [((None, 7),)]


class Listed:
    def __init__(self, draw, length=3):
        self.draw, self.length, self.calls = draw, length, 0

    def __len__(self):
        return self.length

    def __iter__(self):
        self.calls += 1
        return iter(self.draw(self.calls))


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        (iter(range(3)), "has no length"),
        (Listed(lambda _: range(2)), "has the length 3, but drew 2"),
        (Listed(lambda _: np.random.default_rng().permutation(12), 12), "draws differently"),
        (Listed(lambda calls: range(calls, calls + 3)), "set_epoch"),
        (DistributedSampler(VALUES, 2, 0), "other replicas"),
    ],
)
def test_a_sampler_that_cannot_be_honoured_is_refused_at_once(sampler, message):
    with pytest.raises(shoal.ShoalError, match=message):
        adding().batches(DataLoader(VALUES, sampler=sampler), max_epochs=1)


class Noisy:
    def __init__(self, generator=np.random, fatal=None):
        self.generator, self.fatal = generator, fatal

    def __len__(self):
        return 40

    def __getitem__(self, index):
        if worker := get_worker_info():
            assert worker.dataset is self and self.started
            Path(f"loaded-{index}").touch()
            if index == self.fatal and not Path("killed").exists():
                Path("killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
        return index + self.generator.random() + random.random() + torch.rand(())


def start_worker(number):
    get_worker_info().dataset.started = True


@pytest.mark.parametrize("mode", [{}, SYNC], ids=["async", "sync"])
def test_workers_give_the_same_bytes_and_leave_the_same_generators(mode):
    def loader(**options):
        return lambda: DataLoader(Noisy(), 4, shuffle=True, **options)

    assert seen(loader(num_workers=2, worker_init_fn=start_worker), 12, **mode) == seen(
        loader(), 12, **mode
    )
    assert len(list(Path().glob("loaded-*"))) == 40


def test_workers_load_ahead():
    trainer = adding()
    for _ in trainer.batches(
        DataLoader(Noisy(), num_workers=1, worker_init_fn=start_worker), max_steps=1
    ):
        wait_until(Path("loaded-1").exists, "the next batch to be loaded")
        trainer.step()


@pytest.mark.slow
def test_a_worker_may_be_killed(caplog):
    killed = seen(
        lambda: DataLoader(Noisy(fatal=7), 4, num_workers=2, worker_init_fn=start_worker), 10
    )
    assert Path("killed").exists() and "workers again" in caplog.text
    assert killed == seen(lambda: DataLoader(Noisy(), 4), 10)


def test_a_bad_item_in_a_worker_is_named():
    loader = DataLoader(
        ["1", "2", "x"],
        2,
        num_workers=1,
        collate_fn=lambda texts: torch.tensor([*map(float, texts)]),
    )
    with pytest.raises(shoal.JobFailedError, match=r"item 2 .*ValueError: could not convert"):
        adding().fit(loader, max_epochs=1)


def test_a_dataset_with_a_generator_of_its_own_is_warned_of(caplog):
    adding(**SYNC).fit(DataLoader(Noisy(), 20), max_epochs=1)
    assert "generator" not in caplog.text
    adding(**SYNC).fit(DataLoader(Noisy(np.random.default_rng(0)), 20), max_epochs=1)
    assert "a random generator of its own" in caplog.text
