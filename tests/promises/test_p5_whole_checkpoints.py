"""A checkpoint is whole or absent, and opens on any number of shards."""

import signal
from functools import partial

import pytest

from shoal.checkpoint import folders
from tests.support import faults
from tests.support.waiting import wait_until


def checkpoints(job):
    return [folders.folder(job.dir, name) for name in folders.whole(job.dir)]


def test_a_shard_dies_after_its_peer_has_saved_and_before_the_pointer_moves(new_job, etcd, calm):
    job = new_job(etcd, sync=4, batch_seconds=0.01)
    job.master(2, "--checkpoint-interval", 0.1)
    job.pserver()
    victim = job.pserver(fault=faults.die_after_peer_saved)
    job.trainer()
    assert victim.wait() == -signal.SIGKILL
    status = job.wait_status("the lack", lambda status: status["state"] == "recovering")
    assert status["checkpoint_step"] == 0
    assert [name.step for name in folders.whole(job.dir)] == [0]
    job.pserver()
    assert job.finish() == calm(4)
    assert len(list((job.dir / "checkpoints").iterdir())) == len(checkpoints(job)) == 3


def test_a_full_disk_costs_a_checkpoint_and_never_the_previous_one(new_job, etcd, calm):
    job = new_job(etcd, sync=4, gates=[15], batch_seconds=0.01)
    full = job.folder / "full"
    master = job.master(1, "--checkpoint-interval", 0.05, "--keep-checkpoints", 1)
    job.pserver(fault=partial(faults.full_disk_while, full))
    job.trainer()
    job.wait_gate(15)
    job.wait_checkpoint()
    full.touch()
    job.open_gate(15)
    master.says("cannot write a checkpoint")
    status = job.wait_status("the last step", lambda s: s["step"] == 36 and s["waiting_for"])
    assert "No space left on device" in status["waiting_for"]
    assert [path.name for path in checkpoints(job)] == [status["checkpoint"]]
    assert 0 < status["checkpoint_step"] <= 15
    full.unlink()
    assert job.finish() == calm(4)


def test_the_final_model_waits_for_room_without_taking_more(new_job, etcd):
    job = new_job(etcd)
    (full := job.folder / "full").touch()
    master = job.master(fault=partial(faults.full_disk_while, full))
    job.pserver()
    job.trainer()
    wait_until(lambda: master.output.count("cannot write a checkpoint") > 1, "a second try")
    assert [name.step for name in folders.attempts(job.dir)] == [140, 0]
    full.unlink()
    job.finish()


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "bit": lambda folder: flip_a_bit(folder / "part-1.safetensors"),
    "missing": lambda folder: (folder / "part-0.safetensors").unlink(),
    "manifest": lambda folder: (folder / "manifest.json").write_text("{"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(new_job, etcd, calm, damage):
    job = new_job(etcd, sync=4, epochs=1, batch_seconds=0.01)
    job.start(2, 1, "--checkpoint-interval", 0.05)
    job.finish()
    newest, before = folders.whole(job.dir)[:2]
    DAMAGE[damage](folders.folder(job.dir, newest))
    job.options["epochs"] = 2
    master, _, _ = job.start(1, 1)
    assert job.finish() == calm(4)
    assert "is damaged" in master.output
    assert f"starts from step {before.step}" in master.output


def test_a_job_whose_checkpoints_are_all_damaged_fails(new_job, etcd):
    job = new_job(etcd, epochs=1)
    job.start(1, 1)
    job.finish()
    for folder in checkpoints(job):
        flip_a_bit(folder / "part-0.safetensors")
    job.options["epochs"] = 2
    _, _, (trainer,) = job.start(1, 1)
    assert trainer.wait() == 1
    assert "Every checkpoint" in trainer.output


@pytest.mark.parametrize("finished", [False, True])
def test_a_dataset_that_has_changed_is_refused_by_file(new_job, etcd, finished):
    job = new_job(etcd, gates=[] if finished else [30], batch_seconds=0.005)
    job.start(1, 1, "--checkpoint-interval", 0.05)
    job.finish() if finished else job.wait_gate(30)
    job.kill_all()
    job.open_gate(30)
    part = job.data / "part-3"
    text = part.read_text()
    part.write_text(text.replace("50\n", "51\n"))
    _, _, (trainer,) = job.start(1, 1)
    assert trainer.wait() != 0
    assert f"{str(part)!r} has changed" in trainer.output
    job.kill_all()
    part.write_text(text)  # with another mtime
    job.start(1, 1)
    job.finish()
    assert job.counts() == {2}
