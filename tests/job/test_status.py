import json
import re
from collections import Counter
from contextlib import closing
from functools import partial
from urllib.request import ProxyHandler, build_opener

import pytest
from prometheus_client.parser import text_string_to_metric_families
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import faults
from tests.support.etcd import free_port
from tests.support.links import Relay

ODD = 'a "b"/c\\d\ne \x1b[31m{é}'
SLOW = 0.1


def scrape(member):
    with build_opener(ProxyHandler({})).open(f"http://{member.metrics}/metrics") as reply:
        families = text_string_to_metric_families(reply.read().decode())
        return [sample for family in families for sample in family.samples]


def test_a_job_with_odd_names_is_watched_through_a_rollback(new_job, etcd):
    job = new_job(etcd, f"{ODD}{free_port()}", logs=ODD, hooks=True, gates=[90])
    job.environment |= {"SHOAL_METRICS": "127.0.0.1", "SHOAL_LOG_FORMAT": "json"}
    _, (shard,), _ = job.start(1, 1)
    job.wait_gate(90)
    watch = job.spawn("status", ["status", *job.where(), "--watch", "--json"])

    status = job.status()
    assert (status["state"], status["total_steps"], status["checkpoint_step"]) == (
        "running",
        140,
        75,
    )
    assert status["seconds_left"] > 0 and status["checkpoint_age"] >= 0
    assert {ODD, "train_loss", "val_loss"} <= status["metrics"].keys()
    rates = {m["role"]: m["samples_per_second"] for m in status["members"]}
    assert rates["trainer"] > 0 and rates["pserver"] > 0 and status["staleness"] == 0

    samples = scrape(job.member("master")) + scrape(job.member("pserver"))
    ours = {(s.name, s.labels.get("name")): s for s in samples if s.name.startswith("shoal_")}
    assert {sample.labels["job_name"] for sample in ours.values()} == {job.name}
    assert 75 <= ours["shoal_metric", ODD].value < 90
    assert 75 < ours["shoal_step", None].value <= ours["shoal_shard_step", None].value == 90
    assert ours["shoal_shard_busy_seconds_total", None].value > 0

    def events(run="train"):
        return EventAccumulator(str(job.dir / "tensorboard" / run), {"scalars": 0}).Reload()

    assert events().Scalars(ODD)[-1].step > 75  # so the rollback has something to take back
    assert job.command("clean").wait() == 2
    lost = job.member("pserver").id
    shard.kill()
    standing = job.wait_status("its loss", lambda status: status["state"] == "recovering")
    assert standing["samples_per_second"] is None and "train_loss" in standing["metrics"]
    job.pserver()
    job.wait_status("the rollback", lambda status: status["generation"] == 2)
    job.open_gate(90)
    job.finish()

    read = events()
    for name in read.Tags()["scalars"]:
        steps = [event.step for event in read.Scalars(name)]
        assert steps == sorted(set(steps)), name
    assert read.Scalars(ODD)[-1].step == 140
    assert 75 in [event.step for event in read.Scalars(ODD)]
    read = events("validation")
    assert [event.step for event in read.Scalars("val_loss")] == [70, 140]
    assert read.Scalars("val_loss")[-1].value == pytest.approx(
        job.results()[0]["metrics"]["val_loss"]
    )

    states = [json.loads(line)["state"] for line in watch.output.splitlines()]
    assert (states[0], states[-1]) == ("running", "finished")
    for process in job.processes[:3]:
        lines = [json.loads(line) for line in process.output.splitlines()]
        assert {(line["job"], line["role"]) for line in lines} == {(job.name, process.role)}

    text = job.command("status").output
    assert re.search(f"recovery .* from step 75: {lost} was lost", text)
    assert "step             140 of 140 (100%)" in text and "bottleneck " in text
    assert f"{json.dumps(ODD, ensure_ascii=False)} " in text and "\x1b" not in text
    assert job.status()["metrics"] == pytest.approx(job.results()[0]["metrics"])

    with closing(etcd.store(job.name + "x")) as neighbour:
        neighbour.write("job", b"{}")
        assert job.command("clean").wait() == 0
        assert (len(neighbour.read().entries), job.view().snapshot.entries) == (1, {})


@pytest.mark.parametrize("cause", ["data", "compute", "network", "shard"])
def test_the_bottleneck_is_named(new_job, cause):
    options = {"data": {"decode_seconds": SLOW}, "compute": {"batch_seconds": SLOW}}
    job, port = new_job(epochs=100, **options.get(cause, {})), free_port()
    with closing(Relay(port, SLOW / 2 * (cause == "network"))) as relay:
        job.master(1, "--transport", "grpc")
        fault = partial(faults.slow_updates, SLOW * (cause == "shard"))
        job.pserver("--listen", f"127.0.0.1:{port}", "--advertise", relay.address, fault=fault)
        job.trainer()
        status = job.wait_status("some steps", lambda status: status["step"] >= 15)
        assert status["bottleneck"] == cause, status["batch_seconds"]
        assert Counter(member["bottleneck"] for member in status["members"]) == {None: 2, cause: 1}
        assert f"bottleneck       {cause}: " in job.command("status").output
