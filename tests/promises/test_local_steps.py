"""Local steps follow a reference in plain PyTorch, and give the same bytes on any cluster."""

import copy
import math
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import SumMetric

import shoal
from tests.support import faults
from tests.support.small import adding, decode, numbers, total

pytestmark = pytest.mark.usefixtures("forked_roles")

INPUTS = torch.arange(94 * 3.0).view(94, 3).sin()
# 24 batches: a step of two whole rounds, and one whose second round is short.
DATA = DataLoader(TensorDataset(INPUTS, INPUTS.prod(1, keepdim=True)), 4)
WIDTH, LOCAL = 2, 7
MODE = {"mode": "sync", "batches_per_step": WIDTH, "local_steps": LOCAL}


class Counting(torch.optim.Optimizer):
    """It has plain values in its state, and no shard may run it."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                state["count"] = state.get("count", 0) + 1
                state["last"] = parameter.grad + state.get("last", 0) / 2
                parameter -= group["lr"] * state["last"] / state["count"]


OPTIMIZERS = {
    "SGD": partial(torch.optim.SGD, lr=0.05, momentum=0.9),
    "AdamW": partial(torch.optim.AdamW, lr=0.01, amsgrad=True),
    "Adagrad": partial(torch.optim.Adagrad, initial_accumulator_value=0.1),
    "NAdam": torch.optim.NAdam,
    "Counting": Counting,
}


def build(name):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(3, 5, bias=False), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 1)
    )
    optimizer = OPTIMIZERS[name](model.parameters())
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)


def merged(values, records):
    """Tensors are averaged, and counters are those of the first round."""
    if isinstance(values[0], dict):
        return {key: merged([each[key] for each in values], records) for key in values[0]}
    if torch.is_tensor(values[0]) and values[0].dim():
        return sum(n * value for n, value in zip(records, values, strict=True)) / sum(records)
    return values[0]


def reference(name, epochs):
    model, optimizer, scheduler = build(name)
    rounds = [list(DATA)[at : at + LOCAL] for at in range(0, len(DATA), LOCAL)]
    for step in [rounds[:WIDTH], rounds[WIDTH:]] * epochs:
        start, ends = copy.deepcopy((model.state_dict(), optimizer.state_dict())), []
        for batches in step:
            model.load_state_dict(start[0])
            optimizer.load_state_dict(copy.deepcopy(start[1]))
            for inputs, targets in batches:
                optimizer.zero_grad()
                mse_loss(model(inputs), targets).backward()
                optimizer.step()
            ends.append(
                copy.deepcopy(
                    {"model": model.state_dict(), "state": optimizer.state_dict()["state"]}
                )
            )
        end = merged(ends, [sum(len(inputs) for inputs, _ in batches) for batches in step])
        model.load_state_dict(end["model"])
        optimizer.load_state_dict(start[1] | {"state": end["state"]})
        scheduler.step()
    model[1].num_batches_tracked.fill_(len(DATA) * epochs)
    return model.state_dict(), optimizer.state_dict()["state"]


def check(model, optimizer, expected):
    torch.testing.assert_close(
        (model.state_dict(), optimizer.state_dict()["state"]), expected, rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_fit_follows_the_reference_and_goes_on_in_a_loop_of_ones_own(name):
    def trainer_of(model, optimizer, scheduler):
        return shoal.Trainer(
            model,
            optimizer,
            loss=mse_loss,
            scheduler=scheduler,
            scheduler_interval="step",
            dir="job",
            **MODE,
        )

    model, optimizer, _ = parts = build(name)
    result = (trainer := trainer_of(*parts)).fit(DATA, max_epochs=1)
    assert result.steps == 2
    check(model, optimizer, reference(name, 1))
    for inputs, targets in trainer.batches(DATA, max_epochs=3):
        mse_loss(model(inputs), targets).backward()
        trainer.step()
    check(model, optimizer, expected := reference(name, 3))

    model, optimizer, _ = build(name)
    shoal.load(model, "job", optimizer=optimizer)
    check(model, optimizer, expected)
    shoal.load(model, "job/model.safetensors")


def test_the_same_bytes_on_any_cluster_and_through_kills(new_job, etcd):
    options = {"sync": 3, "local_steps": 4, "hooks": True, "epochs": 3}
    calm, job = new_job(**options), new_job(etcd, **options, gates=[10])
    calm.start(1, 1)
    master = job.master(2, "--checkpoint-interval", 0.05)
    shards = [job.pserver(), job.pserver("--transport", "tcp")]
    assert job.trainer(fault=partial(faults.die_between_shards, 5)).wait() == -signal.SIGKILL
    trainers = [job.trainer(), job.trainer("--transport", "grpc"), job.trainer()]
    job.wait_gate(10, trainers=2)
    for process in (master, shards[0], trainers[0]):
        process.kill()
    job.master(2), job.pserver()
    job.open_gate(10)
    assert job.finish() == calm.finish()
    assert (job.counts(), job.story()) == ({3}, calm.story())


def test_a_batch_that_is_skipped_or_raises_costs_its_round_nothing():
    raised, seen = [], []

    class Note(shoal.Callback):
        def on_train_batch_end(self, batch_idx):
            seen.append(batch_idx)

    def step_fn(model, batch):
        if batch[0] == 64 and not raised:
            raised.append(True)
            raise ArithmeticError
        return None if batch[0] == 4 else -model[0] * batch.sum()

    trainer = adding(
        step_fn=step_fn, skip_nonfinite=True, **MODE | {"batches_per_step": 1, "local_steps": 3}
    )
    data = numbers("1\n2\n4\n8\nnan\n16\n32\nx\n64\n128\n256\n", max_bad_records=1)
    result = trainer.fit(data, max_epochs=1, callbacks=Note())
    assert (total(trainer), result.steps) == (1 + 2 + 32 + 64 + 128 + 256, 2)
    assert [[number for _, number in skip.records] for skip in result.skipped] == [
        [3, 4],
        [5, 6],
        [8],
    ]
    assert seen == [0, 1, 2, 3, 3, 4, 5]
    assert result.metrics["train_loss"] == pytest.approx(-(3 * 32 + 2 * 35 * 192 + 227 * 256) / 6)


def test_a_skipped_batch_leaves_the_buffers_as_they_were():
    model, optimizer, _ = build("SGD")
    inputs = INPUTS.clone()
    inputs[5] = math.nan
    trainer = shoal.Trainer(
        model, optimizer, step_fn=lambda m, x: m(x).mean(), skip_nonfinite=True, **MODE
    )
    trainer.fit(DataLoader(inputs, 4, num_workers=1, drop_last=True), max_epochs=1)
    assert model[1].num_batches_tracked == 22 and model[1].running_mean.isfinite().all()


@pytest.mark.parametrize(
    "kind", [partial(torch.optim.SGD, lr=0.1, momentum=0.5), torch.optim.SparseAdam]
)
def test_one_round_a_step_is_plain_training_even_with_sparse_gradients(kind):
    ours = nn.Embedding(50, 2, sparse=True)
    plain, data = copy.deepcopy(ours), DataLoader(torch.arange(40) % 13, 4)
    optimizer = kind(plain.parameters())
    for ids in data:
        optimizer.zero_grad()
        plain(ids).square().sum().backward()
        optimizer.step()
    options = MODE | {
        "batches_per_step": 1,
        "step_fn": lambda model, ids: model(ids).square().sum(),
    }
    shoal.Trainer(ours, kind(ours.parameters()), **options).fit(data, max_epochs=1)
    torch.testing.assert_close(ours.weight, plain.weight)


def test_a_fused_optimizer_gets_its_state_in_the_layout_of_its_weights():
    ours = nn.Conv2d(3, 2, 2).to(memory_format=torch.channels_last)
    plain, data = copy.deepcopy(ours), DataLoader(torch.arange(324.0).sin().view(12, 3, 3, 3))
    optimizer = torch.optim.Adam(plain.parameters(), 0.01, fused=True)
    for images in data:
        optimizer.zero_grad()
        plain(images).square().sum().backward()
        optimizer.step()
    options = MODE | {"batches_per_step": 1, "step_fn": lambda model, x: model(x).square().sum()}
    shoal.Trainer(ours, torch.optim.Adam(ours.parameters(), 0.01, fused=True), **options).fit(
        data, max_epochs=1
    )
    torch.testing.assert_close(ours.weight, plain.weight)


def test_a_round_counts_only_for_the_state_and_the_metrics_that_it_has():
    def step_fn(model, batch):
        if batch[0] != 3:
            trainer.log("some", 9.0 * (batch[0] == 4))
        return model[int(batch[0] == 4)] * batch[0]

    model = nn.ParameterList([torch.zeros(()), torch.zeros(1)])
    optimizer = torch.optim.Rprop(model.parameters(), 0.01)
    trainer = shoal.Trainer(model, optimizer, step_fn=step_fn, **MODE | {"local_steps": 2})
    result = trainer.fit(numbers("1\n2\n3\n4\n", batch_size=1), max_epochs=1)
    assert result.metrics["some"] == 3
    assert optimizer.state[model[1]]["step_size"].item() == pytest.approx(0.01)


def test_an_optimizer_that_comes_to_keep_something_outside_its_state_is_refused():
    class Decaying(Counting):
        scale = 1.0

        def step(self):
            super().step()
            if any(state["count"] == 3 for state in self.state.values()):
                self.scale *= 0.9

    model = nn.Linear(3, 1)
    trainer = shoal.Trainer(model, Decaying(model.parameters()), loss=mse_loss, **MODE)
    with pytest.raises(shoal.ShoalError, match=r"Decaying.step\(\) changes 'scale'"):
        trainer.fit(DATA, max_epochs=1)


def test_a_streams_metrics_count_each_batch_of_a_round():
    numbers("".join(f"{n}\n" for n in range(40)))
    Path("_SUCCESS").touch()
    trainer = adding(
        step_fn=lambda model, batch: (-model[0] * batch.sum(), batch),
        metrics={"sum": SumMetric()},
        compression="fp16",
        **MODE | {"batches_per_step": 1},
    )
    result = trainer.fit(shoal.Stream("*.txt", batch_size=2, decode=decode, idle_timeout=0))
    assert (result.steps, result.metrics["train_sum"], total(trainer)) == (3, 780, 780)


def test_what_cannot_work_is_refused_by_name():
    model = nn.ModuleDict({"films": shoal.Embedding(2)})
    with pytest.raises(shoal.ShoalError, match=r"local_steps cannot .* 'films\.weight'"):
        shoal.Trainer(model, torch.optim.SGD(model.parameters()), **MODE)
    with pytest.raises(shoal.ShoalError, match="local_steps is for mode='sync'"):
        adding(local_steps=2)
    with pytest.raises(shoal.ShoalError, match="local_steps must be"):
        adding(**MODE | {"local_steps": 0})
    with pytest.raises(shoal.ShoalError, match="scale_by_staleness is for mode='async'"):
        adding(**MODE, scale_by_staleness=True)
