"""Updates equal torch.optim's on the same batches."""

import copy
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

import shoal
from tests.support.plain import assert_same, train_plainly

pytestmark = pytest.mark.usefixtures("forked_roles")

one_of = st.sampled_from
COMMON = {
    "lr": one_of([1e-3, 1e-2]),
    "weight_decay": one_of([0, 0.1]),
    "maximize": st.booleans(),
}
ADAM = {
    "betas": one_of([(0.9, 0.999), (0.3, 0.9), (0.0, 0.99)]),
    "eps": one_of([1e-8, 1e-3]),
    "amsgrad": st.booleans(),
}
OPTIONS = {
    "SGD": st.fixed_dictionaries(
        COMMON | {"momentum": one_of([0, 0.9]), "dampening": one_of([0, 0.3])}
    )
    | st.fixed_dictionaries(COMMON | {"momentum": st.just(0.8), "nesterov": st.just(True)}),
    "Adam": st.fixed_dictionaries(COMMON | ADAM),
    "AdamW": st.fixed_dictionaries(COMMON | ADAM),
    "Adagrad": st.fixed_dictionaries(
        COMMON
        | {
            "lr_decay": one_of([0, 0.1]),
            "eps": one_of([1e-10, 1e-2]),
            "initial_accumulator_value": one_of([0, 0.5]),
        }
    ),
    "RMSprop": st.fixed_dictionaries(
        COMMON
        | {
            "alpha": one_of([0.99, 0.9]),
            "eps": one_of([1e-8, 1e-2]),
            "momentum": one_of([0, 0.5]),
            "centered": st.booleans(),
        }
    ),
}
SHAPES = st.lists(
    one_of([(), (1,), (0, 3), (7,), (3, 5, 2), (33, 17), (130, 131)]), min_size=1, max_size=2
)
OPTIMIZERS = st.fixed_dictionaries(
    {
        kind: st.lists(st.tuples(options, SHAPES), min_size=6, max_size=8)
        for kind, options in OPTIONS.items()
    }
)


def build(optimizers):
    torch.manual_seed(0)
    model, built = nn.ParameterList(), []
    for kind, groups in optimizers.items():
        listed = []
        for options, shapes in groups:
            parameters = [nn.Parameter(torch.randn(shape) / 4) for shape in shapes]
            model.extend(parameters)
            listed.append({"params": parameters, **options})
        built.append(getattr(torch.optim, kind)(listed, **groups[0][0] | {"lr": 1.0}))
    return model, built


def noisy_loss(model, step):
    """Its gradient depends on the weights, and stays clear of zero, where Adam's sign is a toss."""
    noise = torch.Generator().manual_seed(step)
    total = 0
    for p in model:
        size = 1 + torch.rand(p.shape, generator=noise)
        sign = torch.randint(2, p.shape, generator=noise) * 2 - 1
        total = total + (size * sign * p + 0.05 * p.square()).sum()
    return total


def steps(count):
    return DataLoader(range(count), batch_size=None)


@settings(max_examples=5)
@given(OPTIMIZERS, st.integers(1, 2), st.booleans())
def test_every_optimizer_and_option(optimizers, pservers, sync):
    reference, plain = build(optimizers)
    train_plainly(reference, plain, noisy_loss, range(40))
    model, ours = build(optimizers)
    mode = {"mode": "sync", "batches_per_step": 1} if sync else {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHOAL_PSERVERS", str(pservers))
        shoal.Trainer(model, ours, step_fn=noisy_loss, **mode).fit(steps(40), max_epochs=1)
    assert_same(model, reference)


def test_optimizer_state_is_taken_over_and_handed_back():
    kinds = {kind: [({"lr": 0.01}, [(5,)])] for kind in OPTIONS}
    kinds["SGD"] = [({"lr": 0.01, "momentum": 0.9, "dampening": 0.5}, [(5,)])]
    reference, plain = build(kinds)
    train_plainly(reference, plain, noisy_loss, [0, 1, 2] * 3)
    model, ours = build(kinds)
    train_plainly(model, ours, noisy_loss, range(3))
    shoal.Trainer(model, ours, step_fn=noisy_loss).fit(steps(3), max_epochs=1)
    train_plainly(model, ours, noisy_loss, range(3))
    assert_same(model, reference)


@pytest.mark.parametrize(
    "mode", [{}, {"mode": "sync", "batches_per_step": 1}], ids=["async", "sync"]
)
def test_a_head_that_is_used_on_odd_steps_does_not_move_on_even_ones(mode):
    torch.manual_seed(0)
    model = nn.ModuleDict({"body": nn.Linear(3, 3), "head": nn.Linear(3, 1)})
    reference = copy.deepcopy(model)

    def optimizer(model):
        return torch.optim.AdamW(model.parameters(), 0.05, weight_decay=0.1)

    def step_fn(model, step):
        hidden = model.body(torch.full((3,), step / 5))
        return (model.head(hidden) if step % 2 else hidden).square().sum()

    trainer, heads = shoal.Trainer(model, optimizer(model), **mode), []
    for step in trainer.batches(steps(10), max_epochs=1):
        heads.append(model.head.weight.detach().clone())
        step_fn(model, step).backward()
        trainer.step()
    moved = [not torch.equal(before, after) for before, after in pairwise(heads)]
    assert moved == [step % 2 == 1 for step in range(9)]
    train_plainly(reference, [optimizer(reference)], step_fn, range(10))
    assert_same(model, reference)


@pytest.mark.parametrize(("records", "epochs", "total"), [(37, 1, 1), (150, 2, 6)])
def test_a_sync_step_is_one_step_on_the_mean_loss_of_its_records(records, epochs, total):
    torch.manual_seed(0)
    model, dataset = (
        nn.Linear(4, 1),
        TensorDataset(torch.randn(records, 4), torch.randn(records, 1)),
    )
    reference = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    trainer = shoal.Trainer(model, optimizer, loss=mse_loss, mode="sync", batches_per_step=2)
    assert trainer.fit(DataLoader(dataset, 32), max_epochs=epochs).steps == total
    train_plainly(
        reference,
        [torch.optim.SGD(reference.parameters(), 0.1)],
        lambda model, batch: mse_loss(model(batch[0]), batch[1]),
        list(DataLoader(dataset, 64)) * epochs,
    )
    assert_same(model, reference)


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.frozen = nn.Embedding(9, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.out = nn.Linear(4, 9, bias=False)
        self.out.weight = self.embed.weight
        self.frozen.requires_grad_(False)
        self.unoptimized = nn.Parameter(torch.rand(3).double())
        self.register_buffer("mask", torch.tensor([0.1, -torch.inf]))
        self.register_buffer("flag", torch.tensor([False, True, False]))
        self.register_buffer("total", torch.zeros((), dtype=torch.float64))
        self.register_buffer("seen", torch.zeros(1, dtype=torch.int16))

    def forward(self, ids):
        self.total = self.total + ids.sum()  # replaces the buffer
        self.seen += len(ids)
        self.flag.logical_not_()
        return self.out(self.frozen(self.norm(self.embed(ids)))) * self.unoptimized[0].float()


@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_buffers_and_tied_and_frozen_weights(monkeypatch, transport):
    monkeypatch.setenv("SHOAL_TRANSPORT", transport)
    monkeypatch.setenv("SHOAL_PSERVERS", "2")
    torch.manual_seed(0)
    model, data = Assorted(), DataLoader(torch.arange(27) * 5 % 9, batch_size=4)
    reference = copy.deepcopy(model)

    def optimizer(model):
        trained = [p for p in model.parameters() if p is not model.unoptimized]
        return torch.optim.SGD(trained, 0.05, momentum=0.9, weight_decay=0.1)

    def step_fn(model, ids):
        return nn.functional.cross_entropy(model(ids), ids)

    result = shoal.Trainer(model, optimizer(model), step_fn=step_fn).fit(data, max_epochs=1)
    train_plainly(reference, [optimizer(reference)], step_fn, data)
    assert_same(model, reference)
    assert model.out.weight is model.embed.weight
    loaded = Assorted()
    loaded.load_state_dict(load_file(result.model_path))
    assert_same(loaded, reference)


def test_a_sync_step_merges_floats_by_records_and_counters_by_their_increase():
    model, inputs = nn.BatchNorm1d(1), torch.arange(7.0)[:, None] ** 2
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    trainer = shoal.Trainer(
        model, optimizer, step_fn=lambda m, x: m(x).sum(), mode="sync", batches_per_step=2
    )
    trainer.fit(DataLoader(inputs, batch_size=5), max_epochs=1)
    assert model.running_mean.item() == pytest.approx(0.1 * inputs.mean().item())
    assert model.num_batches_tracked.item() == 2


def test_a_64_mib_tensor_trains_over_grpc(monkeypatch):
    """The lane's channel refuses any message over the chunk size, in either direction."""
    monkeypatch.setenv("SHOAL_TRANSPORT", "grpc")
    start = torch.arange(1 << 24, dtype=torch.float32)
    model = nn.ParameterList([start.clone()])
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    trainer = shoal.Trainer(model, optimizer, step_fn=lambda m, _: m[0].square().sum() / 2)
    trainer.fit(steps(2), max_epochs=1)
    assert torch.equal(model[0].detach(), start / 4)


@pytest.mark.parametrize("trainers", [1, 2])
def test_scale_by_staleness_changes_only_steps_from_older_weights(new_job, trainers):
    job = new_job(scale_by_staleness=True, epochs=1, gates=[0])
    job.start(1, trainers)
    job.start_together(trainers)
    job.finish()
    assert max(job.counts()) == 1 and (min(job.counts()) < 0.75) == (trainers > 1)
