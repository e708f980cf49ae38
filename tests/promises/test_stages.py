"""A script of several fits gives the same bytes on a cluster as under plain `python`."""

import json

import psutil
import pytest

from tests.support.job import Job
from tests.support.processes import ROOT
from tests.support.waiting import wait_until


def script(job, **options):
    return [ROOT / "tests/scripts/stages.py", json.dumps({"folder": str(job.folder)} | options)]


def outcome(job):
    """Each stage's model, and what every trainer has seen after each fit."""
    models = [path.read_bytes() for path in sorted(job.dir.rglob("model.safetensors"))]
    seen, *others = job.results()
    assert len(models) == 4 and all(other == seen for other in others)
    return models, seen


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("plain"))
    try:
        assert job.python(*script(job)).wait() == 0, job.logs()
        assert [steps for steps, *_ in outcome(job)[1]] == [12, 6, 18, 12, 6]
        return outcome(job)
    finally:
        job.close()


@pytest.mark.xdist_group("stages")
def test_a_kill_in_each_stage_and_a_trainer_that_joins_in_the_last(new_job, plain):
    job = new_job()
    run = job.run("--trainers", 2, "--pservers", 2, script=script(job, gates=[1, 2, 3]))
    for stage, role in enumerate(("pserver", "master", "trainer"), 1):
        job.wait_gate(stage)
        psutil.Process(victim := job.pids(role)[0]).kill()
        wait_until(lambda: victim not in job.pids(role), "the kill to show")  # noqa: B023
        if role == "trainer":
            job.spawn("trainer", ["trainer", *job.where(), *script(job, gates=[3])])
            job.wait_status("three trainers", lambda _: len(job.pids("trainer")) == 3)
        job.open_gate(stage)
    job.finish()
    assert run.output.count("starting another") == 3
    assert len(job.results()) == 3 and outcome(job) == plain


@pytest.mark.slow
@pytest.mark.xdist_group("stages")
def test_a_stop_ends_the_script_and_all_roles_go_on_with_a_new_store(new_job, new_etcd, plain):
    job = new_job(new_etcd().start())

    def start(**options):
        trainers = [
            job.spawn("trainer", ["trainer", *job.where(), *script(job, **options)])
            for _ in range(2)
        ]
        return [job.master(), job.pserver(), *trainers]

    roles = start(gates=[2])
    job.wait_gate(2)
    stop = job.spawn("stop", ["stop", *job.where()])
    wait_until(lambda: job.view().stop, "the request")
    job.open_gate(2)
    assert [process.wait() for process in (stop, *roles)] == [0] * 5
    said = "".join(role.output for role in roles)
    assert (
        not job.results()
        and "the script ends here" in said
        and "the job finished at step 8" not in said
    )
    job.etcd = new_etcd().start()
    start()
    job.finish()
    assert outcome(job) == plain


def test_the_trainer_that_is_global_zero_before_its_fit_runs_the_hooks(new_job):
    job = new_job()
    run = job.run("--trainers", 2, script=[ROOT / "tests/scripts/global_zero.py", job.folder])
    job.wait_gate("tracker")
    job.wait_status("the other to join", lambda status: status["state"] == "running")
    job.open_gate("tracker")
    job.finish()
    assert run.output.count("opened=True") == 2 and "opened=False" not in run.output
