"""Every record of every epoch is applied once on every shard, whoever dies."""

import signal
from functools import partial

import pytest

from tests.support import faults
from tests.support.job import RECORDS

MODES = pytest.mark.parametrize("sync", [None, 4], ids=["async", "sync"])


@MODES
def test_each_record_counts_once_an_epoch(new_job, etcd, sync):
    job = new_job(etcd, sync=sync, epochs=3, gates=[0])
    job.start(2, 3)
    job.start_together(3)
    job.finish()
    assert job.counts() == {3}
    results = job.results()
    assert [(r["epochs"], r["steps"]) for r in results] == [(3, 54 if sync else 210)] * 3
    assert [r["counted"] for r in results] == pytest.approx([3 * RECORDS] * 3)
    assert sum(result["zero"] for result in results) == 1


def test_max_steps_is_exact_and_a_higher_limit_goes_on(new_job, etcd):
    job = new_job(etcd, steps=37, batch_size=8)
    job.start(2, 3)
    job.finish()
    assert {(r["steps"], r["counted"], r["stop_reason"]) for r in job.results()} == {
        (37, 37 * 8, "max_steps")
    }
    job.options["steps"] = None
    job.start(3, 2)
    job.finish()
    assert job.counts() == {2}


@MODES
def test_a_trainer_dies_between_its_pushes_to_two_shards(new_job, etcd, calm, sync):
    job = new_job(etcd, sync=sync)
    job.start(2, 0)
    assert job.trainer(fault=partial(faults.die_between_shards, 12)).wait() == -signal.SIGKILL
    job.trainer()
    model = job.finish()
    assert job.counts() == {2}
    assert not sync or model == calm(4)
    assert job.status()["generation"] == 1


def test_a_trainers_death_costs_only_the_batch_in_flight(new_job, etcd):
    job = new_job(etcd, gates=[30], batch_size=4, epochs=1)
    _, _, (trainer,) = job.start(1, 1)
    job.wait_gate(30)
    trainer.kill()
    job.open_gate(30)
    job.trainer()
    job.finish()
    assert len((job.folder / "batches").read_text().split()) == RECORDS // 4


def test_a_paused_trainer_that_wakes_does_no_harm(new_job, etcd):
    job = new_job(etcd, gates=[20, 100])
    _, _, (sleeper,) = job.start(2, 1)
    job.wait_gate(20)
    sleeper.signal(signal.SIGSTOP)
    job.open_gate(20)
    job.trainer()
    job.wait_gate(100)  # in the second epoch, so its task has been done
    sleeper.signal(signal.SIGCONT)
    sleeper.says("registers again")
    job.open_gate(100)
    job.finish()
    assert job.counts() == {2}


@MODES
def test_a_stalled_trainers_tasks_go_to_another(new_job, etcd, sync):
    job = new_job(etcd, sync=sync)
    master, _, _ = job.start(1, 0, "--task-timeout", 1)
    job.trainer(options={"gates": [5]})
    job.wait_gate(5)
    job.wait_status(
        "the stall", lambda s: "makes none in the batch of record" in (s["waiting_for"] or "")
    )
    assert job.trainer().wait() == 0
    assert "makes no progress" in master.output
    job.open_gate(5)
    job.finish()
    assert job.counts() == {2}


def test_a_dead_trainer_does_not_hold_back_one_that_is_bound_to_it(new_job, etcd):
    job = new_job(etcd, max_staleness=2)
    job.start(1, 0)
    slow = job.trainer(options={"gates": [0]})
    job.wait_gate(0)
    job.trainer()
    job.wait_status("the fast one's lead", lambda status: status["step"] == 3)
    assert len((job.folder / "batches").read_text().split()) == 3
    slow.kill()
    job.finish()
    assert job.counts() == {2}


@MODES
def test_a_standby_master_takes_over_and_loses_nothing(new_job, etcd, calm, sync):
    job = new_job(etcd, sync=sync, gates=[10])
    master, _, _ = job.start(2, 2)
    job.wait_gate(10)
    job.master(2)
    job.wait_status("a standby", lambda status: any(m["standby"] for m in status["members"]))
    master.kill()
    job.open_gate(10)
    model = job.finish()
    assert job.counts() == {2}
    assert not sync or model == calm(4)
    assert job.status()["generation"] == 1


@pytest.mark.parametrize("everyone", [False, True], ids=["shard", "everyone"])
def test_sigterm_replays_nothing(new_job, etcd, everyone):
    job = new_job(etcd, batch_seconds=0.05)
    master, shards, trainers = job.start(2, 1)
    job.wait_status("some steps", lambda status: status["step"] > 20)
    leavers = [*trainers, *shards, master] if everyone else shards[:1]
    for process in leavers:
        process.signal(signal.SIGTERM)
    assert {process.wait() for process in leavers} == {128 + signal.SIGTERM}
    assert job.status()["checkpoint_step"] > 20
    job.start(2, 1) if everyone else job.pserver()
    job.finish()
    assert job.counts() == {2}
    # The trainer's own signal may catch it in a batch.
    assert 140 <= len((job.folder / "batches").read_text().split()) <= 140 + everyone


def test_sigterm_hands_tasks_and_the_election_over_without_waiting_for_a_lease(new_job, etcd):
    job = new_job(etcd, gates=[10])
    job.environment["SHOAL_LEASE_TTL"] = 1000
    master, _, (trainer,) = job.start(1, 1, "--task-timeout", 1000)
    job.wait_gate(10)
    job.master()
    job.wait_status("a standby", lambda status: any(m["standby"] for m in status["members"]))
    for process in (trainer, master):
        process.signal(signal.SIGTERM)
        assert process.wait() == 128 + signal.SIGTERM
    job.open_gate(10)
    job.trainer()
    job.finish()
    assert job.counts() == {2}
