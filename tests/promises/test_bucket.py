"""A job whose folder is in a bucket, on a real S3 server."""

import json
import threading

import pytest
import torch
from safetensors.torch import load

import shoal
from shoal.checkpoint.folders import Name
from shoal.job import claims
from shoal.master.checkpoints.files import CheckpointFiles
from tests.checkpoint.test_deltas import train
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.xdist_group("bucket"), pytest.mark.slow]

FULL = {"sync": 4, "tables": True, "hooks": True}


def test_roles_that_share_no_folder_give_the_bytes_of_a_local_job(new_job, etcd, s3):
    local = new_job(**FULL)
    local.start(1, 1)
    job = new_job(etcd, s3=s3, gates=[10, 20], **FULL)
    master, shards, _ = job.start(2, 2, "--checkpoint-interval", 0.05, "--task-timeout", 2)
    job.wait_gate(10)
    job.wait_checkpoint()
    shards[0].kill()
    job.pserver()
    job.open_gate(10)
    job.wait_gate(20)
    master.kill()
    job.master(2)
    job.open_gate(20)
    assert job.finish() == local.finish() and job.story() == local.story()
    causes = [recovery["cause"] for recovery in job.status()["recoveries"]]
    assert any("pserver" in cause for cause in causes) and "a master began a new term" in causes
    stored = s3.system.cat(s3.system.find(str(job.dir)))
    assert any("tfevents" in name for name in stored) and not list(
        job.folder.rglob("*.safetensors")
    )
    assert not any(b"dummy" in content for content in stored.values()) and "dummy" not in job.logs()


@pytest.mark.parametrize("fault", [500, 503, "drop"])
def test_training_goes_on_while_the_store_fails(new_job, etcd, s3, calm, fault):
    job = new_job(etcd, s3=s3, sync=4, gates=[2], batch_seconds=0.02)
    job.options["data"] = None  # so that it is read from the disk
    job.start(1, 1, "--checkpoint-interval", 0.05)
    job.wait_gate(2)
    s3.fault = lambda method, path: fault
    job.open_gate(2)
    status = job.wait_status("the last step", lambda s: s["step"] == 36 and s["waiting_for"])
    assert "a checkpoint that cannot be written" in status["waiting_for"]
    s3.fault = lambda method, path: None
    assert job.finish() == calm(4)


def test_training_goes_on_while_the_store_answers_nothing(new_job, etcd, s3, calm):
    job, back = new_job(etcd, s3=s3, sync=4, gates=[2], batch_seconds=0.02), threading.Event()
    job.options["data"] = None
    job.start(1, 1, "--checkpoint-interval", 0.05)
    job.wait_gate(2)
    s3.fault = lambda method, path: not back.wait()
    job.open_gate(2)
    try:
        assert job.wait_status("the last step", lambda s: s["step"] == 36)["checkpoint_step"] < 36
    finally:
        back.set()
    assert job.finish() == calm(4)


def test_a_death_in_an_upload_keeps_the_last_checkpoint_and_leaves_no_upload(
    new_job, etcd, s3, calm
):
    job, killed = new_job(etcd, s3=s3, sync=4, gates=[2], batch_seconds=0.02), threading.Event()
    _, (shard,), _ = job.start(1, 1, "--checkpoint-interval", 0.05)

    def kill_in_upload(method, path):
        if method == "PUT" and "part-0" in path and not killed.is_set():
            s3.system.call_s3("create_multipart_upload", Bucket="jobs", Key=path.split("/", 2)[2])
            shard.kill()
            killed.set()

    job.wait_gate(2)
    s3.fault = kill_in_upload
    job.open_gate(2)
    wait_until(killed.is_set, "an upload")
    assert len(s3.uploads()) == 1
    job.pserver()
    assert job.finish() == calm(4) and not s3.uploads()


def test_a_second_job_on_the_prefix_is_refused(new_job, etcd, s3):
    first, second = new_job(etcd, s3=s3, gates=[1]), new_job(etcd, s3=s3)
    first.start(1, 1)
    first.wait_gate(1)
    second.dir = first.dir
    assert (master := second.master()).wait() == 2 and "Another job is running" in master.output
    first.open_gate(1)
    first.finish()


def test_a_claim_that_is_not_renewed_is_taken_over(s3, monkeypatch):
    monkeypatch.setattr(claims, "STALE_SECONDS", 0.5)
    locks = (folder := s3.new_prefix()) / ".locks"
    (locks / "job-7").write_bytes(b"dead 3")
    with claims.claim_folder(folder, "job", "ours"):
        assert locks.names() == ["job-8"]


@pytest.mark.parametrize(
    ("folder", "variables", "message"),
    [
        ("s3://jobs/job", {"AWS_ACCESS_KEY_ID": "stranger"}, "your credentials"),
        ("s3://jobs/job", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "signature"),
        ("s3://jobs/job", {"AWS_ACCESS_KEY_ID": ""}, "Unable to locate credentials"),
        ("gs://bucket/job", {}, "gcsfs"),
        ("memory://job", {}, "only if it is absent"),
        ("s3://key:hidden@jobs/job", {}, "no password"),
    ],
)
def test_what_is_wrong_with_a_bucket_is_named_at_the_start(new_job, s3, folder, variables, message):
    job = new_job(s3=s3)
    job.dir, job.environment = folder, job.environment | variables
    assert (run := job.run()).wait() == 2
    assert message in run.output and "Traceback" not in run.output and "hidden" not in run.output


def test_commands_and_load_take_the_url_and_the_folder_can_move(new_job, s3):
    job = new_job(s3=s3)
    url, expected = str(job.dir), train("unbroken", 40)[1]
    result, halfway = train(url, 20)
    assert result.model_path == f"{url}/model.safetensors"
    for path in (url, result.model_path, f"{url}/checkpoints/checkpoint-00000020"):
        table = shoal.Embedding(3)
        assert shoal.load(table, path) == 20
        torch.testing.assert_close(table.state_dict(), halfway, rtol=0, atol=0)
    assert json.loads(job.command("status", "--json").output)["step"] == 20
    listing = job.spawn("checkpoints", ["checkpoints", url])
    export = job.spawn("export", ["export", url, f"{url}/10.safetensors", "--step", 10])
    assert (listing.wait(), export.wait()) == (0, 0) and "checkpoint-00000010" in listing.output
    assert load((job.dir / "10.safetensors").read_bytes()).keys() == halfway.keys()

    s3.system.get(f"{url}/", "moved/", recursive=True)
    assert shoal.load(shoal.Embedding(3), "moved", step=10) == 10
    train("moved", 30)
    s3.system.put("moved/", f"{(other := s3.new_prefix())}/", recursive=True)
    torch.testing.assert_close(train(str(other), 40)[1], expected, rtol=0, atol=0)
    rewound = train("rewound", 40, ckpt_path=f"{url}/checkpoints/checkpoint-00000010")[1]
    torch.testing.assert_close(rewound, expected, rtol=0, atol=0)

    s3.system.rm(url, recursive=True)
    assert train(url, 5)[0].steps == 5


def test_an_attempt_that_fails_late_leaves_the_files_that_a_successor_may_name(s3):
    files = CheckpointFiles(s3.new_prefix(), 3)
    (rows := files.folder(name := Name(1, 1, 1, 1)) / "rows").write_bytes(b"?")
    files._abandon(name)
    assert rows.exists()


def test_shoal_stop_takes_the_url(new_job, s3):
    job = new_job(s3=s3, epochs=1000, batch_seconds=0.01)
    job.run()
    job.wait_status("some steps", lambda status: status["step"])
    assert job.command("stop").wait() == 0
    job.finish()
