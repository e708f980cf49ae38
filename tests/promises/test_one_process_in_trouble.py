"""A bad machine is not a bad batch, and one trainer's trouble is not the job's."""

import json
import re
import signal
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from shoal.errors import JobFailedError
from shoal.process.exits import CRASHED, REFUSED
from tests.support.small import adding
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("sync", [None, 4], ids=["async", "sync"])
@pytest.mark.parametrize("sick", ["raises", "nan"])
def test_a_sick_trainer_is_put_out_and_nothing_is_skipped(new_job, etcd, calm, sync, sick):
    job = new_job(etcd, sync=sync, skip_nonfinite=True, gates=[0], batch_seconds=0.05)
    master, _, _ = job.start(1, 1)
    trainer = job.trainer(options={"sick": sick})
    job.start_together(2)
    assert trainer.wait() == CRASHED
    named = f"(pid {trainer.pid} on"
    assert named in master.output and named in trainer.output
    model = job.finish()
    assert any(named in recovery["cause"] for recovery in job.status()["recoveries"])
    assert model == calm(4) if sync else job.counts() == {2}


@pytest.mark.parametrize("sync", [None, 4], ids=["async", "sync"])
def test_batches_that_are_not_finite_anywhere_are_skipped_and_nobody_is_put_out(
    new_job, etcd, calm, sync
):
    options = {"skip_nonfinite": True, "nan_records": tuple(range(0, 1112, 40))}
    job = new_job(etcd, sync=sync, gates=[0], **options)
    job.start(2, 3)
    job.start_together(3)
    model, alone = job.finish(), calm(sync, **options)
    assert len(job.results()) == 3 and len(job.results()[0]["skipped"]) > 30
    assert model == alone


def test_a_job_that_skips_a_thousand_steps_in_a_row_has_diverged(forked_roles):
    def fit(bad):
        data = DataLoader(torch.tensor([1.0] + [torch.nan] * bad + [1.0]))
        return adding(skip_nonfinite=True).fit(data, max_epochs=1)

    result = fit(999)
    (manifest,) = result.model_path.parent.glob("checkpoints/step-00001001*/manifest.json")
    assert (len(result.skipped), json.loads(manifest.read_text())["ledger"]["skips"]) == (999, [])
    with pytest.raises(JobFailedError, match="has diverged: it skipped 1,000 steps in a row"):
        fit(1000)


@pytest.mark.parametrize("trouble", ["set-up", "ckpt_path"])
def test_a_newcomers_trouble_ends_only_the_newcomer(new_job, etcd, trouble):
    job = new_job(etcd, gates=[30])
    job.start(1, 1)
    job.wait_gate(30)
    if trouble == "set-up":
        (job.folder / "bad-set-up").touch()
    newcomer = job.trainer(options={"ckpt_path": str(job.folder / "nowhere")})
    assert newcomer.wait() == CRASHED
    assert ("timed out" if trouble == "set-up" else "nowhere") in newcomer.output
    job.open_gate(30)
    job.finish()
    assert (job.counts(), job.status()["generation"]) == ({2}, 1)


def test_a_newcomer_that_finds_one_more_file_trains_on_the_jobs_files(new_job, etcd):
    job = new_job(etcd, gates=[30])
    _, _, (first,) = job.start(1, 1)
    job.wait_gate(30)
    first.kill()
    (job.data / "part-9").write_text("1\n")
    job.open_gate(30)
    newcomer = job.trainer()
    job.finish()
    assert "part-9" in newcomer.output and job.counts() == {2}


def test_shoal_run_replaces_a_trainer_that_cannot_start_with_growing_pauses(new_job):
    job = new_job(gates=[30])
    run = job.run()
    (pid,) = job.wait_gate(30)
    (job.folder / "bad-set-up").touch()
    psutil.Process(pid).send_signal(signal.SIGKILL)

    def pauses():
        return re.findall(r"status 2; starting another in (\d+) s", run.output)

    wait_until(lambda: len(pauses()) == 2, "three failures")
    assert pauses() == ["1", "2"]
    (job.folder / "bad-set-up").unlink()
    job.open_gate(30)
    assert (run.wait(), job.counts()) == (0, {2})


def test_a_script_that_fails_before_the_first_step_is_bad_input(new_job, etcd):
    job = new_job(etcd)
    Path(job.folder, "bad-set-up").touch()
    _, _, (trainer,) = job.start(1, 1)
    assert trainer.wait() == REFUSED
