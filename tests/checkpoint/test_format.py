"""What an earlier release stored must open in this one. Never write a fixture again: add one."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import shoal
from shoal.checkpoint import manifest

pytestmark = pytest.mark.usefixtures("forked_roles")

FIXTURES = Path(__file__).with_name("fixtures")


def train(folder, steps, version):
    """Each fixture is the last checkpoint of 7 steps on two shards, with what its version can hold."""
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
    for parameter in model.parameters():
        parameter.data = torch.linspace(-1, 1, parameter.numel()).view_as(parameter)
    model[0].bias.requires_grad_(False)  # BatchNorm leaves it a gradient of pure rounding error
    rows = torch.arange(40.0).view(20, 2).sin()

    def step_fn(model, batch):
        return None if trainer.global_step == 2 else (model(batch) - batch[:, :1]).square().mean()

    optimizer = torch.optim.Adam(model.parameters(), 0.05, amsgrad=True)
    if version >= 4:  # a frozen weight, and an optimizer that runs as its class
        optimizer = [
            torch.optim.Adam([model[0].weight], 0.05),
            torch.optim.NAdam(model[2].parameters()),
        ]
    data, options, hooks = DataLoader(rows, 4, shuffle=True), {}, {}
    if version >= 2:
        options = {"averaging": shoal.ModelAverage(0.5, 3)}
        stopping = shoal.EarlyStopping("val_loss", min_delta=100, patience=2)
        hooks = {"validation": data, "callbacks": [stopping, shoal.Logger(2)]}
    trainer = shoal.Trainer(model, optimizer, step_fn=step_fn, dir=folder, **options)
    return trainer.fit(data, max_steps=steps, **hooks), model.state_dict()


@pytest.mark.parametrize("version", range(1, manifest.FORMAT_VERSION + 1))
def test_a_job_goes_on_from_each_format_version(version):
    shutil.copytree(FIXTURES / f"v{version}", "old")
    (resumed, weights), (unbroken, expected) = train("old", 17, version), train("new", 17, version)
    assert (resumed.steps, resumed.skipped) == (17 if version == 1 else 15, unbroken.skipped)
    assert resumed.metrics == pytest.approx(unbroken.metrics, abs=1e-4)
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-4)
    assert not list(Path("old/checkpoints").glob("step-00000000*")), "it started afresh"


def test_an_edited_or_newer_manifest_is_refused(tmp_path, monkeypatch):
    (fixture,) = (FIXTURES / "v1/checkpoints").iterdir()
    stored = manifest.read_manifest(fixture)
    fields = json.loads((fixture / "manifest.json").read_text())
    fields["ledger"]["epoch"] += 1
    Path("manifest.json").write_text(json.dumps(fields))
    with pytest.raises(manifest.DamagedError, match="checksum"):
        manifest.read_manifest(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "FORMAT_VERSION", 999)
        manifest.write_manifest(tmp_path, stored)
    with pytest.raises(shoal.ShoalError, match="Upgrade Shoal"):
        manifest.read_manifest(tmp_path)


BOUNDED = {"min_count": 2, "steps_to_live": 5, "max_rows": 256, "dtype": torch.float16}


def train_table(folder, steps, bounded=False):
    """Its fixtures are of 7 steps on two shards. That of version 5 has a base and a delta."""
    torch.manual_seed(0)
    table = shoal.Embedding(3, **(BOUNDED if bounded else {}))
    optimizer = (shoal.optim.RowWiseAdagrad if bounded else torch.optim.SparseAdam)(
        table.parameters(), 0.1
    )
    trainer = shoal.Trainer(
        table, optimizer, step_fn=lambda table, ids: table(ids).sin().sum(), dir=folder
    )
    ids = (
        torch.arange(400) ** 2 // 1300 % 99 + torch.arange(400) % 3 * 70
        if bounded
        else torch.arange(40) % 35
    )
    trainer.fit(DataLoader(ids * 2**57 - 9, len(ids) // 10), max_steps=steps)
    return table.state_dict()


@pytest.mark.parametrize("fixture", ["v2-table", "v5-table", "v6-bounded"])
def test_a_table_goes_on_from_its_fixture(fixture):
    shutil.copytree(FIXTURES / fixture, "old")
    steps, bounded = (9, True) if "bounded" in fixture else (20, False)
    torch.testing.assert_close(*(train_table(name, steps, bounded) for name in ("old", "new")))
    assert not list(Path("old/checkpoints").glob("step-00000000*")), "it started afresh"
