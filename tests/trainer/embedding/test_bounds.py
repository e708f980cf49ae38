"""Bounded tables and 16-bit rows, in whole jobs."""

import json
import pickle
import subprocess
import sys
from collections import Counter
from random import Random

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

import shoal
from shoal.tensors.rows import Bounds
from tests.support.plain_table import PlainTable

pytestmark = pytest.mark.usefixtures("forked_roles")

EVERY = torch.arange(1500)


def ids_of(batch):
    return torch.tensor(Random(batch).choices(range(len(EVERY)), k=200))


def counting(model, optimizer=None, **options):
    """Each step adds 1 to the rows of its ids."""
    trainer = shoal.Trainer(model, optimizer or torch.optim.SGD(model.parameters(), 1), **options)

    def fit(batches, **limits):
        for batch in trainer.batches(DataLoader(batches, None), **limits):
            model(ids_of(batch)).sum().backward()
            model.weight.grad.fill_(-1)
            trainer.step()

    return fit


def status(folder, *flags):
    command = [sys.executable, "-m", "shoal", "status", "--dir", folder, *flags]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_a_job_follows_the_rules_as_they_change_and_the_next_job_goes_on(monkeypatch):
    def follow(batches, bounds):
        for batch in batches:
            plain.step(Counter(ids_of(batch).tolist()), bounds)

    def check(table):
        assert table(EVERY)[:, 0].tolist() == [plain.updates.get(id, 0) for id in EVERY.tolist()]
        assert sorted(table.state_dict()["ids"].tolist()) == sorted(plain.updates)

    monkeypatch.setenv("SHOAL_PSERVERS", "2")
    table, plain = shoal.Embedding(1, init_std=0, dtype=torch.bfloat16), PlainTable()
    fit = counting(table, dir="job")
    for run, bounds in enumerate([Bounds(), Bounds(3, 9), Bounds(2, 30, 600)]):
        table.min_count = bounds.min_count or 1
        table.steps_to_live, table.max_rows = bounds.steps_to_live or None, bounds.max_rows or None
        fit(range(99), max_steps=12 * run + 12)
        follow(range(12 * run, 12 * run + 12), bounds)
        check(table)
    check(pickle.loads(pickle.dumps(table)))
    sizes = sum(
        (Counter(size | {"table": 0}) for size in json.loads(status("job", "--json"))["tables"]),
        Counter(),
    )
    assert sizes["admitted"] - len(plain.updates) == sizes["evicted"] == plain.evicted > 0
    assert sizes["held_back"] == plain.held_back > 0
    assert load_file("job/model.safetensors")["weight"].dtype == torch.bfloat16

    later = shoal.Embedding(1, init_std=0, min_count=2, steps_to_live=5)
    shoal.load(later, "job", optimizer=(optimizer := torch.optim.SGD(later.parameters(), 1)))
    later.dtype = torch.float16
    later.load_state_dict(later.state_dict())
    counting(later, optimizer)(range(200, 203), max_epochs=1)
    follow(range(200, 203), Bounds(2, 5))
    check(later)


def test_neither_a_second_backward_pass_nor_another_optimizers_job_counts():
    table = shoal.Embedding(1, min_count=2)
    for _ in range(2):
        trainer = shoal.Trainer(table, torch.optim.SGD(table.parameters()))
        for ids in trainer.batches(DataLoader([1, 2, 2], 3), max_epochs=1):
            (loss := table(ids).sum()).backward(retain_graph=True)
            loss.backward()
            trainer.step()
        assert table.state_dict()["ids"].tolist() == [2]


def test_an_id_that_comes_back_starts_afresh_and_a_frozen_table_does_not_age():
    model = nn.ModuleList([shoal.Embedding(2, steps_to_live=2)])
    model.append(shoal.Embedding.from_pretrained([[1.0, 1.0]], steps_to_live=1))
    first, seen = model[0](torch.tensor([0])).detach(), []
    trainer = shoal.Trainer(model, torch.optim.Adagrad(model.parameters(), 1))
    for id in trainer.batches(DataLoader([0, 0, 1, 1, 0, 1]), max_epochs=1):
        seen.append((first - model[0](torch.tensor([0])))[0, 0].item())
        (model[0](id) * model[1](id * 0)).sum().backward()
        trainer.step()
    assert seen == pytest.approx([0, 1, 1 + 0.5**0.5, 1 + 0.5**0.5, 0, 1])


@pytest.mark.parametrize(
    ("dtype", "start", "step"),
    [(torch.float16, 1, 1e-4), (torch.bfloat16, -1, 1e-3), (torch.float16, 0, -1e-8)],
)
def test_updates_below_a_16_bit_rows_precision_count_on_average(dtype, start, step):
    table = shoal.Embedding.from_pretrained(torch.full((500, 9), float(start)), False, dtype=dtype)
    optimizer = torch.optim.SGD(table.parameters(), 1)
    trainer = shoal.Trainer(table, optimizer, step_fn=lambda table, ids: -step * table(ids).sum())
    trainer.fit(DataLoader(range(500), 500), max_epochs=50)
    rows = table(torch.arange(500)).detach()
    assert rows.dtype == torch.float32 and torch.equal(rows, rows.to(dtype).float())
    assert (rows.double() - start).mean().item() == pytest.approx(50 * step, rel=0.03, abs=0)
    assert (rows.T.double().corrcoef() - torch.eye(9)).abs().max() < 0.2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_rows": 300}, r"'users\.weight' has max_rows=300, but one batch has 400"),
        ({"dtype": torch.float16}, r"'users\.weight' has grown beyond float16"),
    ],
)
def test_options_that_cannot_work_end_the_job(options, message):
    model = nn.ModuleDict({"users": shoal.Embedding(2, **options)})
    optimizer = torch.optim.SGD(model.parameters(), 30_000)
    trainer = shoal.Trainer(model, optimizer, step_fn=lambda model, ids: model["users"](ids).sum())
    with pytest.raises(shoal.ShoalError, match=message):
        trainer.fit(DataLoader(range(400), 400), max_epochs=3)


def test_the_status_of_100_tables_fits_on_a_screen():
    model = nn.ModuleList(shoal.Embedding(1, min_count=2) for _ in range(100))
    optimizer = torch.optim.SGD(model.parameters())
    trainer = shoal.Trainer(
        model, optimizer, step_fn=lambda m, ids: sum(t(ids).sum() for t in m), dir="job"
    )
    trainer.fit(DataLoader([1, 1, 2], 3), max_epochs=1)
    assert len((text := status("job")).splitlines()) <= 24
    assert (
        "100 on all shards: 100 rows" in text and "100 admitted, 0 evicted, 100 held back" in text
    )
