"""A sync step with batch_weight and a clipped step is one step on one large batch."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import shoal
from tests.support.plain import assert_same
from tests.support.small import adding, total

pytestmark = pytest.mark.usefixtures("forked_roles")

IGNORED = -100


def loss(outputs, targets):
    return cross_entropy(outputs.flatten(0, 1), targets.flatten())


def test_tokens_weigh_and_the_steps_mean_is_clipped_alike_on_any_shards(monkeypatch):
    torch.manual_seed(0)
    targets = torch.randint(5, (24, 6)).masked_fill(torch.rand(24, 6) < torch.rand(24, 1), IGNORED)
    targets[:2] = IGNORED  # a batch without a token
    tokens = TensorDataset(torch.randint(300, (24, 6)), targets)
    reference = nn.Sequential(nn.Embedding(300, 128), nn.Linear(128, 5))
    models = [copy.deepcopy(reference) for _ in range(2)]
    for pservers, model in zip((1, 3), models, strict=True):
        monkeypatch.setenv("SHOAL_PSERVERS", str(pservers))
        result = shoal.Trainer(
            model,
            torch.optim.SGD(model.parameters(), 0.5),
            loss=loss,
            mode="sync",
            batches_per_step=4,
            batch_weight=lambda batch: (batch[1] != IGNORED).sum(),
            gradient_clip_val=0.3,
            gradient_clip_scope="step",
        ).fit(DataLoader(tokens, 2), max_epochs=1, validation=DataLoader(tokens, 2))
    optimizer = torch.optim.SGD(reference.parameters(), 0.5)
    for inputs, wanted in DataLoader(tokens, 8):
        optimizer.zero_grad()
        loss(reference(inputs), wanted).backward()
        assert nn.utils.clip_grad_norm_(reference.parameters(), 0.3) > 0.3
        optimizer.step()
    assert_same(models[0], reference)
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)
    assert result.metrics["val_loss"] == pytest.approx(
        loss(reference(tokens[:][0]), targets).item()
    )
    assert [skip.reason for skip in result.skipped] == ["its weight is 0"]


def test_sparse_gradients_and_tables_count_in_a_steps_norm(monkeypatch):
    monkeypatch.setenv("SHOAL_PSERVERS", "2")
    model = nn.ModuleList([shoal.Embedding(2, init_std=0), nn.Embedding(9, 2, sparse=True)])
    nn.init.zeros_(model[1].weight)
    shoal.Trainer(
        model,
        torch.optim.SGD(model.parameters(), 1),
        step_fn=lambda model, ids: -sum(table(ids).sum() for table in model),
        mode="sync",
        batches_per_step=2,
        gradient_clip_val=1,
        gradient_clip_scope="step",
    ).fit(DataLoader([1, 2, 2, 3], 2), max_epochs=1)
    # The mean gradient has rows of 0.5, 1 and 0.5 in each, so its norm is the root of 6.
    for table in model:
        assert table(torch.tensor([1, 2]))[:, 0].tolist() == pytest.approx(
            [0.5 / 6**0.5, 1 / 6**0.5], 1e-5
        )


def test_by_default_each_batch_is_clipped():
    trainer = adding(mode="sync", batches_per_step=2, gradient_clip_val=2)
    trainer.fit(DataLoader([1.0, 9.0]), max_epochs=1)
    assert total(trainer) == pytest.approx(1.5)


@pytest.mark.parametrize("weight", [-1, float("nan"), "3", torch.ones(2)])
def test_a_weight_must_be_a_number(weight):
    with pytest.raises(shoal.ShoalError, match="What batch_weight returns must be a number"):
        adding(batch_weight=lambda _: weight).fit(DataLoader([1.0]), max_epochs=1)
