"""Storage that is away is waited for, and never taken for empty."""

import errno
import shutil
from pathlib import Path

import pytest

import shoal
from shoal.checkpoint import folders, pruning
from shoal.checkpoint.manifest import write_manifest
from shoal.errors import JobFailedError
from shoal.proto.job_pb2 import Manifest
from tests.support.faults import away
from tests.support.small import adding, decode, numbers, total

pytestmark = pytest.mark.slow


def waits_for_storage(job):
    status = job.wait_status("the wait", lambda s: "the storage" in (s["waiting_for"] or ""))
    return status["waiting_for"]


@pytest.mark.parametrize("role", ["master", "pserver"])
@pytest.mark.parametrize("lost", ["checkpoints", "the newest", "the folder"])
def test_a_successor_waits_for_checkpoints_that_it_cannot_see(new_job, etcd, role, lost):
    job = new_job(etcd, gates=[60], batch_seconds=0.01)
    master, (shard,), _ = job.start(1, 1, "--checkpoint-interval", 0.05)
    job.wait_gate(60)
    job.wait_checkpoint()
    standby = job.master() if role == "master" else job.pserver()
    job.wait_status("the standby", lambda status: len(status["members"]) == 4)
    (master if role == "master" else shard).kill()
    before, checkpoints = folders.whole(job.dir), job.dir / "checkpoints"
    paths = {"checkpoints": checkpoints, "the newest": checkpoints / job.status()["checkpoint"]}
    with away(paths.get(lost, job.dir)):
        waiting_for = waits_for_storage(job)
        assert "start afresh" in waiting_for or (role, lost) == ("master", "the folder")
    assert folders.whole(job.dir) == before
    job.open_gate(60)
    job.finish()
    assert (job.counts(), standby.wait()) == ({2}, 0)


def test_the_folder_alone_says_that_there_was_a_checkpoint(forked_roles, monkeypatch):
    adding(dir="job").fit(numbers(), max_epochs=1)
    for path in Path("job").glob("store.sqlite*"):
        path.unlink()
    shutil.rmtree("job/checkpoints")
    monkeypatch.setenv("SHOAL_STORAGE_TIMEOUT", "1")
    with pytest.raises(JobFailedError, match="start afresh with another --job and --dir"):
        adding(dir="job").fit(numbers(), max_epochs=2)
    with pytest.raises(shoal.ShoalError, match="Cannot read the checkpoints"):
        shoal.load(adding().model, "job")


def test_processes_that_outlive_the_store_say_that_the_job_is_not_new(new_job, new_etcd):
    etcd = new_etcd().start()
    job = new_job(etcd, gates=[30])
    master, _, _ = job.start(1, 1)
    job.wait_gate(30)
    with away(job.dir / "checkpoints"):
        etcd.close()
        etcd.start()
        job.open_gate(30)
        master.says("Cannot see the checkpoints")
        shutil.rmtree(job.dir / "checkpoints", ignore_errors=True)
    job.finish()
    assert job.counts() == {2}


def test_pruning_removes_nothing_that_it_could_not_see(tmp_path, monkeypatch):
    names = [folders.Name(1, attempt, 1, attempt) for attempt in range(3)]
    for name in names:
        folders.folder(tmp_path, name).mkdir(parents=True)
        write_manifest(folders.folder(tmp_path, name), Manifest())
    look = folders.has_manifest

    def look_while_away(*arguments):
        with away(tmp_path / "checkpoints"):
            return look(*arguments)

    with monkeypatch.context() as patch, pytest.raises(FileNotFoundError):
        patch.setattr(folders, "has_manifest", look_while_away)
        pruning.prune(tmp_path, names[-1], 3, set())
    assert folders.whole(tmp_path) == names[::-1]


@pytest.mark.parametrize("sync", [None, 4], ids=["async", "sync"])
def test_data_that_is_away_uses_up_no_tries(new_job, etcd, calm, sync):
    job = new_job(etcd, sync=sync, gates=[3])
    _, _, (trainer,) = job.start(1, 1)
    job.wait_gate(3)
    with away(job.data):
        job.open_gate(3)
        assert str(job.data) in waits_for_storage(job)
        job.wait_status("more than four tries", lambda _: trainer.output.count("the storage") > 5)
    model = job.finish()
    assert model == calm(4) if sync else job.counts() == {2}


def test_a_job_whose_data_stays_away_saves_its_work_and_goes_on_later(new_job, etcd):
    job = new_job(etcd, gates=[30])
    job.start(1, 1, "--storage-timeout", 1)
    job.wait_gate(30)
    with away(job.data):
        job.open_gate(30)
        assert [process.wait() for process in job.processes] == [1] * 3
    status = job.status()
    assert "--storage-timeout" in status["reason"] and status["checkpoint_step"] > 30
    master, _, _ = job.start(1, 1)
    master.says(f"starts from step {status['checkpoint_step']}")
    job.finish()
    assert job.counts() == {2}


def test_a_mount_that_fails_inside_decode_is_waited_for(forked_roles):
    errors = [OSError(errno.ESTALE, "Stale file handle")] * 5

    def failing(lines):
        if "3" in lines and errors:
            raise errors.pop()
        return decode(lines)

    result = (trainer := adding()).fit(numbers(decode=failing, max_bad_records=9), max_epochs=1)
    assert (total(trainer), result.skipped, errors) == (21, [], [])


def test_work_saved_only_by_a_failure_gives_way_to_mended_data(forked_roles):
    with pytest.raises(JobFailedError, match="record 5"):
        adding(dir="job").fit(numbers("1\n2\n3\n4\nx\n6\n"), max_epochs=1)
    assert shoal.load(adding().model, "job") == 2
    (trainer := adding(dir="job")).fit(numbers("2\n2\n3\n4\n5\n6\n"), max_epochs=1)
    assert total(trainer) == 22
