"""`shoal run` on several nodes."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections import Counter

import psutil
import pytest

from tests.deploy.tools import call
from tests.support.etcd import free_port
from tests.support.processes import ROOT, SHOAL
from tests.support.waiting import wait_until


def nodes_of(job, count, *flags):
    """A function that starts the node of a rank. The nodes make their own token."""
    del job.environment["SHOAL_TOKEN"]
    job.environment["SHOAL_LEASE_TTL"] = 4

    def start(rank, *more, **how):
        return job.run("--nodes", count, "--node-rank", rank, *flags, *more, **how)

    return start


def on_loopback(job, count=2):
    where = ("--listen", "127.0.0.1") if job.etcd else ("--head", f"127.0.0.1:{free_port()}")
    return nodes_of(job, count, *where)


def roles_by_host(status):
    return Counter((member["host"], member["role"]) for member in status["members"])


@pytest.mark.slow
@pytest.mark.isolated
def test_three_hosts_give_one_machines_bytes_after_a_node_and_the_head_are_killed(
    new_job, calm, hosts
):
    job = new_job(sync=3, gates=[10, 20, 30])
    flags = ("--head", "host0:29400", "--pservers", 3, "--checkpoint-interval", 0.2)
    start = nodes_of(job, 3, *flags)
    nodes = {rank: start(rank, host=hosts[rank]) for rank in (2, 1)}
    nodes[2].says("cannot reach the head at host0:29400")
    nodes[0] = start(0, host=hosts[0])
    spread = Counter((h.name, role) for h in hosts for role in ("trainer", "pserver"))
    spread.update([("host0", "master"), ("host1", "master")])
    job.wait_gate(10)
    job.wait_status("every role", lambda status: roles_by_host(status) == spread)

    nodes[1].kill()
    job.open_gate(10)
    job.wait_gate(20)  # so the others have stood in for it
    nodes[1] = start(1, host=hosts[1])
    job.wait_status("a shard to move back", lambda s: roles_by_host(s)["host1", "pserver"])

    nodes[0].kill()
    job.open_gate(20)
    nodes[1].says("cannot reach the head at host0:29400")
    assert "cannot reach the head" in job.command("status").output
    nodes[0] = start(0, host=hosts[0])
    job.wait_gate(30)
    status = json.loads(job.command("status", "--json").output)
    assert (status["trouble"], status["generation"] >= 3) == (None, True)
    job.open_gate(30)
    assert job.finish() == calm(3)


@pytest.mark.slow
def test_with_etcd_the_job_goes_on_without_node_0(new_job, etcd, calm):
    job = new_job(etcd, sync=3, gates=[10])
    start = on_loopback(job)
    first, _ = start(0, "--pservers", 2), start(1, "--pservers", 2)
    job.wait_gate(10)
    job.wait_status("a standby", lambda _: len(job.pids("master")) == 2)
    first.kill()
    job.open_gate(10)
    assert job.finish() == calm(3)
    assert job.status()["generation"] > 1


@pytest.mark.slow
def test_a_shard_moves_to_a_late_node_and_stop_ends_them_all(new_job):
    job = new_job(epochs=10_000, batch_seconds=0.02)
    start = on_loopback(job)
    start(0, "--pservers", 2)
    job.wait_status("steps", lambda status: status["step"])
    late = start(1, "--pservers", 2)

    def is_spread(status):
        theirs = {child.pid for child in psutil.Process(late.pid).children()}
        shards = [m for m in status["members"] if m["role"] == "pserver"]
        placed = sorted(m["pid"] in theirs for m in shards if not m["standby"])
        return status["state"] == "running" and placed == [False, True] and len(shards) == 2

    status = job.wait_status("a shard on each node", is_spread)
    assert [r["cause"] for r in status["recoveries"]] == ["a shard left, or the job was resized"]
    assert job.command("stop").wait() == 0
    job.finish()
    assert job.status()["reason"] == "stopped"


def test_scale_changes_the_trainers_of_shoal_run(new_job):
    job = new_job(epochs=3, gates=[5])
    job.run()
    job.wait_gate(5)
    assert job.command("scale", "--trainers", 2).wait() == 0
    first, _ = job.wait_gate(5, trainers=2) and job.pids("trainer")
    job.environment["SHOAL_TRAINERS"] = 7  # which is meant for `shoal run`
    job.command("scale", "--pservers", 2)
    assert (job.view().scale.trainers, job.view().scale.pservers) == (2, 2)
    job.command("scale", "--trainers", 1)
    wait_until(lambda: job.pids("trainer") == [first], "the second trainer to leave")
    job.open_gate(5)
    job.finish()
    assert job.counts() == {3}


def test_scale_refuses_trainers_that_were_started_by_hand(new_job):
    job = new_job(gates=[5])
    job.start(1, 1)
    job.wait_gate(5)
    refused = job.command("scale", "--trainers", 2)
    assert (refused.wait(), "No `shoal run` starts" in refused.output) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize("store", ["head", "etcd"])
def test_a_wrong_node_is_named_there_and_the_job_goes_on_without_it(new_job, etcd, store):
    job = new_job(etcd if store == "etcd" else None, gates=[5])
    start = on_loopback(job, 6)
    start(0)
    job.wait_gate(5)
    (job.folder / "token").write_text("another")
    wrong = {
        "has another token": start(1, "--token-file", "token"),
        "Two nodes have rank 0": start(0),
        "has --pservers 2": start(2, "--pservers", 2),
        "is not the job's folder": start(3, "--dir", "other", "--token-file", "job/.shoal-token"),
    }
    left_out = shutil.ignore_patterns("*.nb?")
    shutil.copytree(ROOT / "shoal", job.folder / "other-release/shoal", ignore=left_out)
    with (job.folder / "other-release/shoal/errors.py").open("a") as source:
        source.write("# changed\n")
    job.environment["PYTHONPATH"] = job.folder / "other-release"
    wrong["has another release"] = start(4)
    del job.environment["PYTHONPATH"]
    for message, node in wrong.items():
        assert (node.wait(), message in node.output) == (2, True), node.output
    if store == "head":
        lost = start(5, "--head", address := f"127.0.0.1:{free_port()}")
        lost.says(f"cannot reach the head at {address}")
        lost.signal(signal.SIGINT)
        assert lost.wait() == 130
    assert len(job.status()["members"]) == 3
    job.open_gate(5)
    job.finish()
    assert job.counts() == {2}


@pytest.mark.slow
@pytest.mark.isolated
def test_a_node_that_lacks_the_mount_and_a_second_of_one_rank_are_named(new_job, hosts):
    job = new_job(gates=[5])
    job.environment["SHOAL_LEASE_TTL"] = 4
    flags = ["--nodes", 3, "--head", "host0:29400", "--node-rank"]
    job.run(*flags, 0, host=hosts[0])
    job.run(*flags, 1, host=hosts[1])
    job.wait_gate(5, trainers=2)
    twin = job.run(*flags, 1, host=hosts[2])
    hidden = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', job.dir]
    hosts[2].inside += hidden
    blind = job.run(*flags, 2, host=hosts[2])
    assert (twin.wait(), blind.wait()) == (2, 2)
    assert "Two nodes have rank 1: this one, and pid" in twin.output
    assert (
        f"This node's '{job.dir}' is not the job's folder, which node 0 on 'host0'" in blind.output
    )
    job.open_gate(5)
    job.finish()


@pytest.mark.slow
def test_a_head_whose_script_fails_serves_the_other_node_to_the_end(new_job):
    job = new_job(gates=[0])
    start = on_loopback(job)
    (bad := job.folder / "bad.py").write_text("raise ValueError('only here')")
    head, other = start(0, script=[bad]), start(1)
    head.says("serves the store until the others have ended")
    job.open_gate(0)
    assert (other.wait(), head.wait()) == (0, 2)
    assert (job.status()["state"], job.counts()) == ("finished", {2})


@pytest.mark.slow
def test_a_node_whose_trainer_has_left_does_not_stop_the_job_while_another_restarts_its_own(
    new_job,
):
    job = new_job(gates=[10])
    start = on_loopback(job)
    start(0)
    (pid,) = job.wait_gate(10)
    (leaves := job.folder / "leaves.py").write_text("")
    start(1, script=[leaves])
    wait_until(lambda: [n.trains for n in job.view().nodes.values()] == [True, False], "its exit")
    os.kill(pid, signal.SIGKILL)
    job.wait_gate(10, trainers=2)
    job.open_gate(10)
    job.finish()
    assert job.counts() == {2}


@pytest.mark.slow
def test_nodes_in_a_bucket_need_a_token_and_nothing_else_in_common(new_job, s3):
    job = new_job(s3=s3, gates=[5])
    token, start = job.environment["SHOAL_TOKEN"], on_loopback(job)
    refused = start(0)
    assert (refused.wait(), "cannot keep a token in a bucket" in refused.output) == (2, True)
    job.environment["SHOAL_TOKEN"] = token
    for rank in (0, 1):
        (own := job.folder / f"tmp-{rank}").mkdir()
        job.environment["TMPDIR"] = own
        start(rank)
    job.wait_gate(5, trainers=2)
    del job.environment["TMPDIR"]
    assert len(json.loads(job.command("status", "--json").output)["members"]) >= 4
    job.open_gate(5)
    assert [node.wait() for node in job.processes[1:3]] == [0, 0]
    assert job.counts() == {2}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--nodes 2 --dir out", "give each node its own --node-rank, from 0 to 1"),
        ("--nodes 2 --node-rank 2 --dir out", "from 0 to 1"),
        ("--nodes 2 --node-rank 0", "Give every node the same --dir"),
        ("--nodes 2 --ray auto", "Ray chooses the nodes"),
        ("--ray auto --ray-resources GPU", "must be NAME=AMOUNT"),
        ("--nodes 2 --node-rank 1 --dir out --storage-timeout 0", "does not see the same folder"),
    ],
)
def test_bad_input(flags, message):
    done = subprocess.run([*SHOAL, "run", *flags.split(), __file__], capture_output=True, text=True)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


@pytest.mark.slow
@pytest.mark.isolated
def test_the_commands_of_the_page_on_two_machines(new_job, hosts):
    job = new_job()
    del job.environment["SHOAL_TOKEN"]
    (job.folder / "examples").symlink_to(ROOT / "examples")
    job.dir, text = job.folder / "out", (ROOT / "docs/machines.md").read_text()
    lines = iter(re.findall("^shoal (.*)", text, re.M))

    def start(host):
        arguments = shlex.split(next(lines), comments=True)
        return job.spawn("run", arguments, command=[*host.inside, *SHOAL])

    assert start(hosts[0]).wait() == 0
    nodes = start(hosts[0]), start(hosts[1])
    each = Counter((h.name, role) for h in hosts[:2] for role in ("trainer", "pserver", "master"))
    job.wait_status("both", lambda s: s["state"] == "running" and roles_by_host(s) == each)
    assert (status := start(hosts[2])).wait() == 0
    assert "on host1" in status.output
    dashboard = start(hosts[2])
    fetch = "import sys, urllib.request as r; print(r.urlopen(sys.argv[1] + 'figures').read())"
    figures = call(*hosts[2].inside, sys.executable, "-c", fetch, dashboard.page_url())
    assert '"state":"running"' in figures
    assert start(hosts[2]).wait() == 0
    job.wait_status("4 trainers", lambda _: len(job.pids("trainer")) == 4)
    assert start(hosts[2]).wait() == 0
    assert ([node.wait() for node in nodes], list(lines)) == ([0, 0], [])
