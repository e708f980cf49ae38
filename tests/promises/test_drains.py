"""What is taken away in good order costs no work."""

import signal
from functools import partial

import pytest

from shoal.process.exits import LEFT
from tests.support import faults


@pytest.mark.parametrize("roles", ["master pserver", "master pserver trainer standby"])
def test_sigterm_to_several_roles_at_once_replays_no_step(new_job, etcd, roles):
    job = new_job(etcd, batch_seconds=0.02, epochs=3)
    master, (shard,), (trainer,) = job.start(1, 1)
    job.wait_status("some work", lambda status: status["step"] > 10)
    named = {"master": master, "pserver": shard, "trainer": trainer, "standby": job.master()}
    step = job.wait_status("the standby", lambda status: len(status["members"]) == 4)["step"]
    drained = [named[role] for role in roles.split()]
    for process in drained:
        process.signal(signal.SIGTERM)
    assert [process.wait() for process in drained] == [LEFT] * len(drained)
    assert job.status()["checkpoint_step"] >= step
    for process in drained:
        getattr(job, process.role)()
    job.wait_status("the end", lambda status: status["state"] == "finished")
    assert job.counts() == {3}


def test_a_slow_batch_does_not_cost_the_checkpoint(new_job, etcd):
    job = new_job(etcd, gates=[30])
    _, (shard,), _ = job.start(1, 1, "--grace-period", 1)
    job.wait_gate(30)
    shard.signal(signal.SIGTERM)
    assert (shard.wait(), job.status()["checkpoint_step"]) == (LEFT, 30)


def test_a_raised_limit_survives_the_master_but_not_a_new_start(new_job, etcd):
    job = new_job(etcd, epochs=1, gates=[30, 100])
    master, _, _ = job.start(1, 1)
    job.wait_gate(30)
    eager = job.trainer(options={"epochs": 3})
    job.wait_status("the higher limit", lambda _: job.view().job.goal.step == 210)
    eager.kill()
    master.kill()
    job.master(1, "--checkpoint-interval", 0.05)
    job.open_gate(30)
    job.wait_gate(100)
    job.kill_all()
    job.open_gate(100)
    job.options["epochs"] = 2
    job.start(1, 1)
    job.finish()
    assert job.counts() == {2}


def test_a_job_whose_shard_dies_more_often_than_it_checkpoints_says_so(new_job, etcd):
    job = new_job(etcd, gates=[5])
    master, (shard,), _ = job.start(1, 1, "--checkpoint-interval", 60)
    job.wait_gate(5)
    for generation in (2, 3):
        assert "--checkpoint-interval" not in master.output
        shard.kill()
        shard = job.pserver()
        master.says(f"generation {generation} starts")
    master.says("Lower --checkpoint-interval, which is 60 s")


def test_a_trainer_leaves_on_a_sigterm_that_comes_inside_grpc(new_job):
    job = new_job()
    job.master(), job.pserver()
    trainer = job.trainer(fault=partial(faults.sigterm_in_grpc, 6))
    assert trainer.wait() == LEFT and "SIGTERM in gRPC" in trainer.output
    job.trainer()
    job.finish()
    assert job.counts() == {2}
