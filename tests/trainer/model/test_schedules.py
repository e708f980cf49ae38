"""Schedules, clipping, the model average and devices, each against plain PyTorch."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import shoal
from shoal.trainer.model import devices
from shoal.trainer.optim.optimizers import Optimizers
from shoal.trainer.optim.schedule import Schedule
from tests.support.gpu import needs_gpu
from tests.support.small import adding, numbers, total

pytestmark = pytest.mark.usefixtures("forked_roles")

ROWS = torch.arange(96.0).view(32, 3).sin()
DATA = DataLoader(TensorDataset(ROWS, ROWS.sum(1, keepdim=True)), 8)
ONES = DataLoader(torch.ones(4))


def one_weight(schedule, **options):
    model = nn.ParameterList([torch.zeros(())])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    options |= {"scheduler": schedule(optimizer), "dir": "job"}
    return shoal.Trainer(model, optimizer, step_fn=lambda model, _: 1 * model[0], **options)


def test_five_steps_at_each_of_two_rates_over_two_runs():
    def make():
        return one_weight(lambda o: lr_scheduler.StepLR(o, 5, 0.1), scheduler_interval="step")

    make().fit(ONES, max_steps=7)
    (trainer := make()).fit(ONES, max_steps=10)
    assert total(trainer) == pytest.approx(-0.55)
    trainer.fit(ONES, max_steps=11)  # with a scheduler that has moved
    assert total(trainer) == pytest.approx(-0.551)


def test_a_plateau_lowers_the_rate():
    trainer = one_weight(lambda o: lr_scheduler.ReduceLROnPlateau(o, "max", 0.5, patience=1))
    trainer.fit(ONES, max_epochs=6, validation=ONES)
    assert total(trainer) == pytest.approx(-4 * (3 * 0.1 + 2 * 0.05 + 0.025))


def warm_up_then_cosine(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, 0.1), lr_scheduler.CosineAnnealingLR(optimizer, 3)]
    return lr_scheduler.SequentialLR(optimizer, parts, [2])


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.BatchNorm1d(4), nn.Linear(4, 1))


def compare(schedule, interval, device=None, **options):
    def parts(model):
        optimizer = torch.optim.AdamW(model.parameters(), 0.05)
        return optimizer, schedule(optimizer)

    ours, plain = network(), network()
    optimizer, scheduler = parts(ours)
    options |= {"scheduler": scheduler, "scheduler_interval": interval, "device": device}
    trainer = shoal.Trainer(ours, optimizer, loss=mse_loss, gradient_clip_val=0.5, **options)
    result = trainer.fit(DATA, max_epochs=4, validation=DATA)
    optimizer, scheduler = parts(plain)
    for step, (inputs, targets) in enumerate(list(DATA) * 4, 1):
        optimizer.zero_grad()
        mse_loss(plain(inputs), targets).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        optimizer.step()
        if interval == "step" or step % 4 == 0:
            scheduler.step()
    torch.testing.assert_close(ours.cpu().state_dict(), plain.state_dict(), rtol=0, atol=1e-4)
    assert trainer.optimizer.param_groups[0]["lr"] == optimizer.param_groups[0]["lr"]
    expected = mse_loss(plain.eval()(ROWS), ROWS.sum(1, keepdim=True)).item()
    assert result.metrics["val_loss"] == pytest.approx(expected, abs=1e-4)


def one_cycle(optimizer):
    """It moves Adam's first beta too."""
    return lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=16)


def test_a_schedule_by_step_with_clipping():
    compare(one_cycle, "step", mode="sync", batches_per_step=1)


def test_a_schedule_by_epoch_on_weights_that_are_copied_as_to_a_gpu(monkeypatch):
    monkeypatch.setattr(devices, "computes_in_place", lambda device: False)
    compare(warm_up_then_cosine, "epoch")


def test_weights_that_are_copied_may_move_but_not_change(monkeypatch):
    monkeypatch.setattr(devices, "computes_in_place", lambda device: False)

    def train(added):
        def step_fn(model, _):
            model[0].data = model[0].data + added
            return 1 * model[0]

        model = nn.ParameterList([torch.zeros(())])
        trainer = shoal.Trainer(model, torch.optim.SGD(model.parameters(), 1.0), step_fn=step_fn)
        trainer.fit(ONES, max_epochs=2)
        return model[0].item()

    assert train(added=0) == -8
    with pytest.raises(shoal.ShoalError, match="changed in place"):
        train(added=1)


@needs_gpu
def test_a_gpu_gives_the_same_maths():
    compare(one_cycle, "step", device="cuda")


def test_autocast_around_the_whole_loop_sees_new_weights():
    model, seen = nn.Linear(1, 1, bias=False), []
    model.weight.data.zero_()
    trainer = shoal.Trainer(model, torch.optim.SGD(model.parameters(), 1.0), device="auto")
    with torch.autocast(trainer.device.type, torch.bfloat16):
        for batch in trainer.batches(DataLoader(torch.ones(3, 1)), max_epochs=1):
            (output := model(batch)).backward()
            seen.append((output.dtype, output.item()))
            trainer.step()
    assert seen == [(torch.bfloat16, value) for value in (0, -1, -2)]


def test_a_batch_of_any_build_is_moved():
    batch = {"a": [torch.ones(1), "text"], "b": (torch.ones(1),)}
    there = devices.moved(batch, torch.device("meta"))
    assert (there["a"][0].is_meta, there["a"][1], there["b"][0].is_meta) == (True, "text", True)
    assert not batch["a"][0].is_meta


def paddle_window(weights, share, most, epoch_steps):
    current, previous, least = [], [], min(10_000, most)
    for step, weight in enumerate(weights, 1):
        current.append(weight)
        if len(current) >= least and len(current) >= min(most, int(step * share)):
            current, previous = [], current
        if step % epoch_steps == 0:
            least = min(least, step)
    return np.mean(current + previous)


@pytest.mark.parametrize("exponential", [False, True])
def test_validation_and_load_use_the_average(exponential):
    def make():
        average = shoal.ModelAverage(decay=0.75) if exponential else shoal.ModelAverage(0.3, 6)
        return adding(averaging=average, dir="job")

    make().fit(ONES, max_steps=9)
    result = (trainer := make()).fit(ONES, max_steps=30, validation=ONES)
    expected = paddle_window(range(1, 31), 0.3, 6, 4)
    if exponential:
        expected = 1
        for weight in range(2, 31):
            expected = 0.75 * expected + 0.25 * weight
    assert -result.metrics["val_loss"] == pytest.approx(expected)
    assert -trainer.validate(ONES)["val_loss"] == pytest.approx(expected)
    assert total(trainer) == 30
    shoal.load(model := copy.deepcopy(trainer.model), "job", averaged=True)
    assert model[0].item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: adding(device="cuda:99"), "'cuda:99' was asked for, but .*device='auto'"),
        (lambda: adding(device="tpu"), "device must be"),
        (lambda: adding(gradient_clip_val=-1), "gradient_clip_val must be"),
        (lambda: adding(scheduler_interval="batch"), "'epoch' or 'step'"),
        (lambda: adding(scheduler=lr_scheduler.StepLR(adding().optimizer, 1)), "not one of this"),
        (lambda: one_weight(lr_scheduler.ReduceLROnPlateau, scheduler_interval="step"), "once an"),
        (lambda: shoal.ModelAverage(0.5, decay=0.9), "either average_window"),
        (lambda: adding(metrics={"mean": torch.mean}), "torchmetrics.Metric"),
    ],
)
def test_bad_options_are_refused(make, message):
    with pytest.raises(shoal.ShoalError, match=message):
        make()


def test_a_rate_that_is_not_finite_fails_the_job():
    trainer = adding(scheduler_interval="step")
    trainer.scheduler = torch.optim.lr_scheduler.LambdaLR(
        trainer.optimizer, lambda step: 1.0 if step < 2 else float("nan")
    )
    with pytest.raises(shoal.ShoalError, match="The optimizer's lr is nan"):
        trainer.fit(numbers(), max_epochs=1)


SCHEDULES = {
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 1000),
    "sequential": warm_up_then_cosine,
    "one-cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, 1000),
    "milestones": lambda o: lr_scheduler.MultiStepLR(o, [50, 205]),
    "restarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 30, 2),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
}


def scheduled(schedule, rate=0.1):
    optimizer = torch.optim.AdamW([nn.Parameter(torch.zeros(1))], rate)
    made = Schedule(schedule(optimizer), "step", "", Optimizers(optimizer))
    made.begin(None, resumes=False, begun=bool)
    return made


@pytest.mark.parametrize("kind", [float, torch.tensor])
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_that_takes_over_anothers_state_gives_the_same_bits(name, kind):
    first, late = (scheduled(SCHEDULES[name], kind(0.1)) for _ in range(2))
    first.move_to(0, 200)
    late.hear(first.packed())
    assert late._recent.step == 200
    for step in (210, 203, 20):
        first.move_to(0, step)
        late.move_to(0, step)
        assert late.options == first.options


def test_a_changed_scheduler_takes_no_state_from_the_old_one():
    old, new, fresh = (scheduled(lambda o, n=n: lr_scheduler.StepLR(o, n)) for n in (90, 70, 70))
    old.move_to(0, 200)
    new.hear(old.packed())
    for schedule in (new, fresh):
        schedule.move_to(0, 201)
    assert new.options == fresh.options


def test_a_trainer_that_resumes_late_does_not_replay_its_scheduler():
    class Counted(lr_scheduler.CosineAnnealingLR):
        def step(self):
            calls.append(self.last_epoch)
            super().step()

    for steps in (300, 301, 301):
        calls = []
        trainer = one_weight(lambda o: Counted(o, 1000), scheduler_interval="step")
        trainer.fit(DataLoader(torch.ones(400)), max_steps=steps)
        assert steps == 300 or len(calls) < 5
    rates = 0.05 * (1 + np.cos(np.pi * np.arange(301) / 1000))
    assert total(trainer) == pytest.approx(-rates.sum(), rel=1e-5)
