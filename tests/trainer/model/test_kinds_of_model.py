"""Frozen, lazy, quantized and channels_last models, and the rules for buffers."""

import copy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.ao import quantization
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

import shoal
from tests.support.plain import assert_same, train_plainly

pytestmark = pytest.mark.usefixtures("forked_roles")

SYNC = {"mode": "sync", "batches_per_step": 2}


def data(*shape):
    inputs = torch.randn(16, *shape, generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(inputs, inputs.flatten(1)[:, :2]), 4)


def step_fn(model, batch):
    return mse_loss(model(batch[0]), batch[1])


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def check_equals_torch(model, loader, **options):
    reference = copy.deepcopy(model)
    result = shoal.Trainer(model, sgd(model), **{"step_fn": step_fn} | options).fit(
        loader, max_epochs=1
    )
    train_plainly(reference, [sgd(reference)], step_fn, loader)
    assert_same(model, reference)
    return result


class Adapted(nn.Module):
    def __init__(self, dtype=torch.bfloat16):
        super().__init__()
        self.base = nn.Parameter(torch.randn(3, 20_000).to(dtype), requires_grad=False)
        self.register_buffer("scale", torch.rand(3).bfloat16())
        self.head = nn.Linear(3, 2)

    def forward(self, inputs):
        return self.head(inputs @ self.base.float()[:, :3] * self.scale)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int8, torch.float64])
def test_frozen_weights_are_stored_once_and_the_model_file_is_whole(dtype):
    result = check_equals_torch(model := Adapted(dtype), data(3), dir="job")
    (stored,) = Path("job/frozen").iterdir()
    assert (
        sum(f.stat().st_size for f in Path("job/checkpoints").rglob("*.*")) < stored.stat().st_size
    )
    torch.testing.assert_close(load_file(result.model_path), model.state_dict(), rtol=0, atol=0)
    shoal.load(other := Adapted(dtype), "job")
    assert_same(other, model)


def test_a_trainer_takes_the_jobs_frozen_weights():
    def train(seed, epochs, folder):
        torch.manual_seed(seed)
        model = Adapted()
        shoal.Trainer(model, sgd(model), step_fn=step_fn, dir=folder).fit(
            data(3), max_epochs=epochs
        )
        return model

    train(0, 1, "job")
    assert_same(train(1, 2, "job"), train(0, 2, "unbroken"))


def test_a_layer_may_be_unfrozen_during_a_fit_if_it_is_float32():
    def train(model):
        trainer, before = shoal.Trainer(model, sgd(model)), model.base.clone()
        for batch in trainer.batches(data(3), max_epochs=1):
            model.base.requires_grad_(trainer.global_step >= 2)
            step_fn(model, batch).backward()
            trainer.step()
        return not torch.equal(model.base, before)

    assert train(Adapted(torch.float32))
    with pytest.raises(shoal.ShoalError, match=r"'base' has dtype bfloat16.*\.float\(\)"):
        train(Adapted())


def test_a_lazy_models_first_batch_counts_once():
    def build():
        return nn.Sequential(nn.LazyLinear(3, bias=False), nn.LazyBatchNorm1d(), nn.Linear(3, 2))

    model, starts = build(), []
    trainer = shoal.Trainer(model, sgd(model))
    for batch in trainer.batches(data(3), max_epochs=1):
        starts.append(copy.deepcopy(model) if starts else None)
        trainer.log("rows", len(batch[0]))
        step_fn(model, batch).backward()
        trainer.step()
    train_plainly(reference := starts[1], [sgd(reference)], step_fn, data(3))
    assert_same(model, reference)
    assert model[1].num_batches_tracked == 4


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("version", [0, 1])
def test_quantization_aware_training(version):
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(3, 2), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86", version)
    check_equals_torch(quantization.prepare_qat(model), data(3))


def test_channels_last_is_kept():
    model = nn.Sequential(nn.Conv2d(3, 2, 3), nn.Flatten()).to(memory_format=torch.channels_last)

    def checking(model, batch):
        assert model[0].weight.is_contiguous(memory_format=torch.channels_last)
        return step_fn(model, batch)

    check_equals_torch(model, data(3, 3, 3), step_fn=checking)
    checking(model, next(iter(data(3, 3, 3))))


class Remembering(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        for name in ("mean", "increase", "last"):
            self.register_buffer(name, torch.tensor(10.0))

    def forward(self, value):
        for buffer in self.buffers():
            buffer += value
        return self.bias


@pytest.mark.parametrize("rules", [{"m*": "mean", "increase": "increase", "*": "last"}, None])
def test_each_rule_of_buffer_merge_and_the_warning_without_one(rules, caplog):
    model = Remembering()
    trainer = shoal.Trainer(
        model, sgd(model), step_fn=lambda m, b: m(b), buffer_merge=rules, **SYNC
    )
    trainer.fit(DataLoader([1, 3], batch_size=None), max_epochs=1)
    assert [buffer.item() for buffer in model.buffers()] == ([12, 14, 13] if rules else [12] * 3)
    assert caplog.text.count("buffer_merge") == (not rules)


@pytest.mark.parametrize(
    ("rules", "message"), [({"*": "sum"}, "'last'"), ({"queue": "last"}, "matches no buffer")]
)
def test_a_mistaken_rule_is_refused(rules, message):
    with pytest.raises(shoal.ShoalError, match=message):
        shoal.Trainer(model := Remembering(), sgd(model), buffer_merge=rules)


@pytest.mark.filterwarnings("ignore")
def test_torchs_own_buffers_have_their_rules(caplog):
    observer = quantization.MinMaxObserver()
    spectral = (
        nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)),
        nn.utils.spectral_norm(nn.Linear(3, 2)),
    )
    model = nn.Sequential(observer, nn.BatchNorm1d(3), *spectral)
    shoal.Trainer(model, sgd(model), step_fn=step_fn, **SYNC).fit(data(3), max_steps=1)
    assert observer.max_val == list(data(3))[1][0].max() and model[1].num_batches_tracked == 2
    assert "buffer_merge" not in caplog.text
