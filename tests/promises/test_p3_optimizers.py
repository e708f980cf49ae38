"""Each optimizer of torch.optim, and a user's own, equals torch through deaths and resizes."""

import copy
import json

import pytest
import torch
from safetensors.torch import load, load_file
from torch import nn
from torch.utils.data import DataLoader

import shoal
from tests.support.plain import assert_same, train_plainly
from tests.support.processes import ROOT
from tests.support.waiting import wait_until

SCRIPTS = ROOT / "tests/scripts"
ALLOW = "--allow-optimizer", "own_optimizer.Normalized"


def script(job, **options):
    return [SCRIPTS / "optimizers.py", json.dumps({"folder": str(job.folder)} | options)]


def check_equals_torch(job):
    ours = load(job.finish())
    assert len(ours) >= 2 * 13
    torch.testing.assert_close(ours, load_file(job.folder / "torch.safetensors"), rtol=0, atol=1e-5)


@pytest.mark.parametrize(("first", "then"), [(1, 3), pytest.param(3, 1, marks=pytest.mark.slow)])
def test_through_a_shards_death_and_a_resize(new_job, monkeypatch, first, then):
    monkeypatch.chdir(SCRIPTS)
    job = new_job()
    job.master(first, "--checkpoint-interval", 0.05, "--task-timeout", 1)
    shards = [job.pserver(*ALLOW) for _ in range(4)]
    job.spawn("trainer", ["trainer", *job.where(), *script(job, gates=[5, 10, 20])])
    job.wait_gate(5)
    job.open_gate(5)
    job.wait_gate(10)
    job.wait_checkpoint()
    generation, victim = job.view().job.generation, job.member("pserver")
    next(shard for shard in shards if shard.pid == victim.pid).kill()
    job.open_gate(10)
    job.wait_gate(20)
    assert job.view().job.generation > generation
    assert job.command("scale", "--pservers", then).wait() == 0
    wait_until(lambda: len(job.view().job.shards) == then, "the resize")
    job.open_gate(20)
    check_equals_torch(job)


@pytest.mark.slow
def test_a_shard_runs_only_the_classes_that_it_was_allowed(new_job):
    job = new_job()
    job.master()
    job.pserver()
    trainer = job.spawn("trainer", ["trainer", *job.where(), *script(job)])
    assert trainer.wait() != 0
    assert " ".join(ALLOW) in trainer.output


@pytest.mark.slow
def test_shoal_run_allows_what_its_script_uses(new_job):
    job = new_job()
    job.run("--pservers", 2, script=script(job))
    check_equals_torch(job)


def test_a_class_of_the_scripts_own_runs_and_hands_back_its_state():
    class Clamped(torch.optim.NAdam):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.grad.clamp_(-0.1, 0.1)
            super().step()

    def step_fn(model, rows):
        return (model(rows) - 1).square().sum()

    model, data = nn.Linear(1, 1), DataLoader(torch.linspace(-1, 1, 8)[:, None], 2)
    train_plainly(
        reference := copy.deepcopy(model),
        [Clamped(reference.parameters())],
        step_fn,
        list(data) * 3,
    )
    train_plainly(model, optimizers := [Clamped(model.parameters())], step_fn, data)
    shoal.Trainer(model, optimizers, step_fn=step_fn, dir="job").fit(data, max_epochs=1)
    shoal.load(other := nn.Linear(1, 1), "job", optimizer=(loaded := [Clamped(other.parameters())]))
    for each, its in ((model, optimizers), (other, loaded)):
        train_plainly(each, its, step_fn, data)
        assert_same(each, reference)
