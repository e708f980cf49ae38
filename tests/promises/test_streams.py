"""Each record of a stream counts once, whenever its file arrives and whoever dies."""

from urllib.request import urlopen

import pytest
from prometheus_client.parser import text_string_to_metric_families as parse

from tests.support.job import DAYS, RECORDS
from tests.support.waiting import wait_until

FULL = {"sync": 4, "tables": True, "hooks": True}


@pytest.mark.slow
def test_five_nights_give_the_bytes_of_one_run_in_which_every_role_dies(new_job, etcd):
    nightly = new_job(idle_timeout=0, **FULL).watch()
    for day in range(len(DAYS)):
        nightly.deliver(day)
        nightly.start(1, 1)
        nights = nightly.finish()
    assert nightly.counts() == {1}

    job = new_job(etcd, gates=[3, 9, 13], **FULL).watch()
    job.environment["SHOAL_CHECKPOINT_INTERVAL"] = 1000  # so a shard's death replays whole segments
    master, shards, trainers = job.start(3, 2)
    assert job.wait_status("the wait", lambda s: s["waiting_for"] == "data")["state"] == "running"
    job.deliver(0)
    job.wait_gate(3)
    job.deliver(1)
    master.kill()
    job.master(3)
    job.open_gate(3)
    job.wait_trained(2)
    job.deliver(2)
    job.wait_gate(9)
    shards[1].kill()
    trainers[0].kill()
    job.pserver()
    job.trainer()
    job.open_gate(9)
    job.wait_trained(3)
    job.deliver(3)
    job.wait_gate(13)
    job.kill_all()
    job.deliver(4)
    job.open_gate(13)
    job.start(2, 1)
    job.wait_trained(5)
    assert job.command("stop").wait() == 0
    assert job.finish() == nights
    assert job.log("validation.log")[:4] == nightly.log("validation.log")[:4]


@pytest.mark.slow
def test_an_async_stream_in_a_bucket_counts_each_record_and_its_metrics_once(new_job, etcd, s3):
    job = new_job(etcd, s3=s3, tables=True, hooks=True, metrics=True, gates=[10, 30], epochs=5)
    job.watch().deliver(0)
    master, shards, trainers = job.start(2, 2, "--checkpoint-interval", 0.2)
    job.wait_gate(10)
    job.deliver(1)
    trainers[0].kill()
    shards[0].kill()
    job.pserver()
    job.open_gate(10)
    job.wait_logged(2)
    job.deliver(2)
    job.wait_gate(30)
    master.kill()
    job.master(2)
    job.open_gate(30)
    for day in (3, 4):
        job.deliver(day)
        job.wait_logged(day + 1)
    job.finish()
    assert job.counts() == {1}
    scores = [line["metrics"] for line in job.log("segments.log")]
    assert sum(each["train_sum"] for each in scores) == sum(range(RECORDS))
    assert [each["train_most"] + 1 for each in scores] == [sum(DAYS[:n]) for n in range(1, 6)]


def test_the_status_and_prometheus_tell_how_far_it_has_got(new_job):
    job = new_job(gates=[25]).watch()
    job.deliver(0)
    (job.arriving / "day-0" / "cut.gz").write_bytes(b"\x1f\x8b\x08\x00 and no more")
    job.master(1, "--metrics", "127.0.0.1:0")
    job.pserver()
    trainer = job.trainer()
    job.wait_status("the bad file", lambda s: s["stream"] and s["stream"]["set_aside"])
    job.wait_trained(1)
    job.deliver(2)
    job.wait_gate(25)
    job.deliver(3)
    status = job.wait_status("the backlog", lambda s: s["stream"]["backlog"] == 2)
    assert status["total_steps"] is None and 0 <= status["stream"]["newest_age"] < 120
    text = job.command("status").output
    assert "1 trained, 2 to do" in text and "cut.gz' is cut or corrupt" in text
    address = next(m["metrics_address"] for m in status["members"] if m["role"] == "master")
    with urlopen(f"http://{address}/metrics") as page:
        figures = {s.name: s.value for f in parse(page.read().decode()) for s in f.samples}
    names = ("files_trained", "backlog_files", "set_aside_files")
    assert [figures[f"shoal_stream_{name}"] for name in names] == [1, 2, 1]
    assert figures["shoal_stream_newest_age_seconds"] >= status["stream"]["newest_age"]
    job.open_gate(25)
    job.wait_trained(3)
    wait_until(lambda: "waiting for data" in trainer.output, "it to say that it waits")
    job.command("stop")
    job.finish()
    assert job.status()["stream"]["files_trained"] == 3
