"""A sync job gives the same bytes on any cluster, and through any crash."""

import signal
from functools import partial

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import shoal
from tests.support import faults
from tests.support.waiting import wait_until


def lanes(job):
    return {member["lane"] for member in job.status()["members"]} - {None}


def uses_shared_memory(pid):
    return any("shoal-lane" in area.path for area in psutil.Process(pid).memory_maps())


@pytest.mark.parametrize(
    ("trainers", "pservers", "transport"),
    [(2, 3, "auto"), (4, 2, "grpc"), (3, 2, "tcp"), (6, 1, "auto")],
)
def test_any_shape_and_any_lane(new_job, etcd, calm, trainers, pservers, transport):
    job = new_job(etcd if transport == "grpc" else None, sync=4, gates=[0, 30], batch_seconds=0.02)
    job.environment["SHOAL_TRANSPORT"] = transport
    _, shards, _ = job.start(pservers, trainers)
    job.start_together(trainers)
    job.wait_gate(30, min(trainers, 4))
    assert uses_shared_memory(shards[0].pid) == (transport == "auto")
    assert lanes(job) == {"shared_memory" if transport == "auto" else transport}
    job.open_gate(30)
    assert job.finish() == calm(4)


def test_a_mix_of_all_lanes(new_job, calm):
    job = new_job(sync=4, tables=True, gates=[0, 30], batch_seconds=0.02)
    job.master(2)
    job.pserver(), job.pserver("--transport", "tcp")
    for transport in ("auto", "tcp", "grpc"):
        job.trainer("--transport", transport)
    job.start_together(3)
    job.wait_gate(30, 3)
    assert lanes(job) == {"tcp", "grpc"}
    assert sum(map(uses_shared_memory, job.pids("trainer"))) == 1
    job.open_gate(30)
    assert job.finish() == calm(4, tables=True)


def test_the_bytes_depend_on_the_job(calm):
    assert calm(4) != calm(3)


def test_a_model_with_fewer_blocks_than_shards(monkeypatch):
    def train(pservers):
        monkeypatch.setenv("SHOAL_PSERVERS", str(pservers))
        torch.manual_seed(0)
        model = torch.nn.Linear(1, 1)
        data = DataLoader([(torch.tensor([x / 9]), torch.tensor([2.0])) for x in range(9)], 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        trainer = shoal.Trainer(
            model, optimizer, loss=torch.nn.functional.mse_loss, mode="sync", batches_per_step=2
        )
        return trainer.fit(data, max_epochs=2).model_path.read_bytes()

    assert train(4) == train(1)


def test_three_of_four_trainers_are_killed_for_good(new_job, etcd, calm):
    job = new_job(etcd, sync=4, gates=[0, 20], batch_seconds=0.04)
    _, _, trainers = job.start(2, 4)
    job.start_together(4)
    job.wait_gate(20, trainers=4)
    for trainer in trainers[:3]:
        trainer.kill()
    job.open_gate(20)
    assert job.finish() == calm(4)


def test_everything_is_killed_and_resumed_on_more_shards_and_a_new_etcd(
    new_job, etcd, new_etcd, calm
):
    job = new_job(etcd, sync=4, gates=[25], batch_seconds=0.01)
    job.start(2, 2, "--checkpoint-interval", 0.05)
    job.wait_gate(25)
    job.wait_checkpoint()
    assert job.kill_all() == [-signal.SIGKILL] * 5
    job.open_gate(25)
    job.etcd = new_etcd().start()
    _, shards, _ = job.start(3, 2)
    assert job.finish() == calm(4)
    assert "of 3 from step" in shards[0].output
    assert "from step 0" not in shards[0].output


def test_everything_is_killed_twice_within_one_epoch(new_job, etcd, calm):
    job = new_job(etcd, sync=2, epochs=1, gates=[12, 30], batch_seconds=0.02)
    saved = [0]
    for gate in (12, 30):
        job.start(2, 2, "--checkpoint-interval", 0.05)
        job.wait_gate(gate)
        job.wait_checkpoint(after=saved[-1])
        assert job.kill_all() == [-signal.SIGKILL] * 5
        saved.append(job.status()["checkpoint_step"])
        job.open_gate(gate)
    assert 0 < saved[1] < saved[2] < 35
    job.start(2, 2)
    assert job.finish() == calm(2, epochs=1)


@pytest.mark.parametrize("transport", ["auto", "tcp", "grpc"])
def test_a_shard_is_paused_during_a_push_replaced_and_woken(new_job, etcd, calm, transport):
    job = new_job(etcd, sync=4, gates=[20])
    job.environment["SHOAL_TRANSPORT"] = transport
    job.master(2)
    job.pserver()
    sleeper = job.pserver(fault=partial(faults.pause_in_update, 10))
    trainers = [job.trainer(), job.trainer()]
    wait_until(lambda: psutil.Process(sleeper.pid).status() == "stopped", "the shard to pause")
    job.pserver()
    # The trainers' calls to the paused shard have ended, or they could not have got here.
    assert set(job.wait_gate(20)) <= {trainer.pid for trainer in trainers}
    assert job.status()["generation"] == 2
    sleeper.signal(signal.SIGCONT)
    sleeper.says("registers again")
    job.open_gate(20)
    assert job.finish() == calm(4)


@pytest.mark.slow
def test_a_running_job_is_resized_and_stopped_and_goes_on(new_job, calm):
    job = new_job(sync=2, epochs=4, batch_seconds=0.3)
    first = job.run("--trainers", 2, "--pservers", 2)
    job.wait_status("some steps", lambda status: status["step"] > 3)
    for pservers in (3, 1):
        assert job.command("scale", "--pservers", pservers).wait() == 0
        wait_until(lambda n=pservers: len(job.view().job.shards) == n, "the new generation")
        wait_until(lambda n=pservers: len(job.pids("pserver")) == n, "spare shards to leave")
    assert job.command("stop").wait() == 0
    assert first.wait() == 0
    assert {result["stop_reason"] for result in job.results()} == {"stopped"}
    assert job.status()["step"] < 140
    job.options["batch_seconds"] = 0
    job.run()
    assert job.finish() == calm(2, epochs=4)


def test_shoal_run_restarts_each_role(new_job, calm):
    job = new_job(sync=4, gates=[5, 15, 25])
    run = job.run("--trainers", 1, "--pservers", 2, "--checkpoint-interval", 0.05)
    for gate, role in ((5, "master"), (15, "pserver"), (25, "trainer")):
        job.wait_gate(gate)
        psutil.Process(pid := job.pids(role)[0]).kill()
        run.says(f"the {role} with pid {pid} was killed by SIGKILL")
        job.open_gate(gate)
    assert job.finish() == calm(4)
