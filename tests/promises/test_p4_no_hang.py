"""A job finishes, or says what it waits for, or fails naming the cause."""

import itertools
import json
import os
import signal
import time
from contextlib import closing

import psutil
import pytest

from shoal.cluster.store.interface import StoreError
from shoal.cluster.store.messages import encode
from shoal.proto.job_pb2 import Member
from tests.support.etcd import free_port
from tests.support.processes import SHOAL
from tests.support.waiting import wait_until

ROLES = ("master", "pserver", "trainer")


@pytest.mark.parametrize("order", list(itertools.permutations(ROLES)), ids="-".join)
def test_roles_start_in_any_order_and_all_exit(new_job, etcd, order):
    job = new_job(etcd)
    how = {"command": SHOAL} if order == ROLES else {}  # once through the interpreter's whole exit
    for role in order:
        count = 1 if role == "master" else 2
        for _ in range(count):
            job.master(2, **how) if role == "master" else getattr(job, role)(**how)
        if role != order[-1]:
            wait_until(lambda role=role, count=count: len(job.pids(role)) == count, role)
    assert [process.wait() for process in job.processes] == [0] * 5
    job.finish()
    assert job.counts() == {2}


def test_a_role_says_that_it_cannot_reach_etcd_and_whom_it_waits_for(new_job, new_etcd):
    job = new_job(new_etcd())
    waiting = [job.master(2), job.pserver(), job.trainer()]
    for process in waiting:
        process.says(f"cannot reach etcd at {job.etcd.endpoints[0]}")
    job.etcd.start()
    for process in waiting:
        process.says("waiting for 1 shard of 2")
    job.pserver()
    job.finish()


@pytest.mark.parametrize("role", ["master", "pserver"])
def test_a_member_that_cannot_be_reached_is_named_with_the_remedy(new_job, etcd, role):
    job, address = new_job(etcd), f"127.0.0.1:{free_port()}"
    with closing(etcd.store(job.name)) as store:
        store.write(
            "members/far", encode(Member(role=role, id="far", host="other", address=address))
        )
        if role == "master":
            store.write("master", b"far")
    job.pserver() if role == "master" else job.master()
    job.trainer().says(f"far at {address}, which listens only on the loopback of 'other'")


def test_two_jobs_share_an_etcd_whatever_their_names(new_job, etcd):
    name = f"{os.getpid()} é\n"
    jobs = [new_job(etcd, name, epochs=1), new_job(etcd, f"{name}/members/../", epochs=2)]
    for job in jobs:
        job.start(1, 1)
    for epochs, job in enumerate(jobs, 1):
        job.finish()
        assert job.counts() == {epochs}


def test_the_only_trainer_is_killed_and_the_waiting_job_writes_nothing(new_job, new_etcd):
    job = new_job(new_etcd().start(), gates=[5, 100])
    master, _, (trainer,) = job.start(1, 1, "--checkpoint-interval", 1000)
    job.wait_gate(5)
    revision = job.etcd.revision()
    job.open_gate(5)
    job.wait_gate(100)
    assert job.etcd.revision() == revision, "a running job writes nothing for a batch or an epoch"
    trainer.kill()
    # The state changes with the lease. The master's one write comes a moment later.
    job.wait_status("the loss to be noted", lambda status: status["recoveries"])
    revision = job.etcd.revision()
    assert json.loads(job.command("status", "--json").output)["waiting_for"] == "a trainer"
    master.says("waiting for a trainer")
    assert job.etcd.revision() == revision
    job.open_gate(100)
    job.trainer()
    job.finish()
    assert job.counts() == {2}


def test_one_of_three_shards_is_killed(new_job, etcd):
    job = new_job(etcd, gates=[90], batch_seconds=0.02)
    _, shards, trainers = job.start(3, 2, "--checkpoint-interval", 0.1)
    job.wait_gate(90)
    job.wait_checkpoint()
    shards[1].kill()
    job.open_gate(90)
    status = job.wait_status("the lack", lambda status: status["waiting_for"] == "1 shard of 3")
    assert status["state"] == "recovering"
    trainers[0].says("waiting for 1 shard of 3")
    job.pserver()
    job.finish()
    assert job.counts() == {2}
    assert (job.status()["generation"], len(job.results())) == (2, 2)


def test_a_trainer_is_killed_while_it_waits_for_the_job_to_start(new_job, etcd):
    job = new_job(etcd)
    trainer = job.trainer()
    wait_until(lambda: job.pids("trainer") == [trainer.pid], "it to register")
    trainer.kill()
    job.wait_status("it to leave", lambda status: status["members"] == [])
    job.start(1, 1)
    job.finish()


def test_latecomers_to_a_finished_job_exit_with_its_result(new_job, etcd):
    job = new_job(etcd)
    job.start(1, 1)
    model = job.finish()
    assert job.trainer().wait() == 0
    first, second = job.results()
    assert first == second
    late = job.master(), job.pserver()
    assert job.finish() == model
    assert all("finished at step 140 before this process started" in p.output for p in late)


def test_a_trainer_with_another_spec_is_refused_and_the_job_goes_on(new_job, etcd):
    job = new_job(etcd, gates=[5])
    job.start(1, 1)
    job.wait_gate(5)
    for _ in ("while it runs", "after it has finished"):
        stranger = job.trainer(options={"batch_size": 8})
        assert stranger.wait() == 2
        assert "batch_size is 16 in the job and 8 here" in stranger.output
        job.open_gate(5)
        job.finish()


def test_a_fit_after_a_break_on_a_cluster_fails_the_job(new_job):
    job = new_job(own_loop=True, break_at=2, again=True)
    run = job.run("--trainers", 2)
    assert run.wait() == 1
    assert "set trainer.should_stop = True" in run.output and "starting another" not in run.output


@pytest.mark.parametrize("own_loop", [False, True], ids=["fit", "own-loop"])
def test_a_batch_that_keeps_raising_fails_every_role(new_job, etcd, own_loop):
    job = new_job(etcd, raising_record=20, shuffle=False, own_loop=own_loop)
    job.start(2, 2)
    assert [process.wait() for process in job.processes] == [1] * 5
    status = job.status()
    assert status["state"] == "failed"
    assert f"records 6-21 of {str(job.data / 'part-3')!r}" in status["reason"]
    assert 'raise ArithmeticError("the model cannot take this record")' in status["reason"]
    job.options["raising_record"] = None
    job.start(1, 1)
    job.wait_status("the new run", lambda status: status["state"] != "failed")
    job.finish()
    assert job.counts() == {2}


@pytest.mark.parametrize("sync", [None, 4], ids=["async", "sync"])
def test_a_batch_that_keeps_killing_its_trainer_is_named(new_job, etcd, sync):
    job = new_job(etcd, deadly_record=20, shuffle=False, sync=sync)
    master, _, _ = job.start(1, 0)
    for _ in range(4):
        assert job.trainer().wait() == -signal.SIGKILL
    assert master.wait() == 1
    assert f"running the batch of records 6-21 of {str(job.data / 'part-3')!r}" in master.output


def test_shoal_run_gives_up_on_a_crash_loop(new_job):
    job = new_job()
    (script := job.folder / "crash.py").write_text("import os\nos.kill(os.getpid(), 9)\n")
    run = job.run(script=[script])
    assert run.wait() == 1
    assert "The trainer is in a crash loop" in run.output
    assert job.status()["state"] == "failed"
    job.check_nothing_left()


def test_deaths_with_progress_between_them_are_no_crash_loop(new_job):
    job = new_job(batch_seconds=0.01, epochs=1000)
    run = job.run()
    step = 0
    for _ in range(7):
        step = job.wait_status("progress", lambda s, step=step: s["step"] > step + 10)["step"]
        psutil.Process(pid := job.pids("master")[0]).kill()
        run.says(f"pid {pid} was killed")
    assert job.command("stop").wait() == 0
    assert run.wait() == 0


@pytest.mark.parametrize("how", ["run", "python"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "sigkill"])
def test_ending_the_launcher_ends_every_process(new_job, how, number):
    job = new_job(gates=[30])
    launcher = job.run("--pservers", 2) if how == "run" else job.python(*job.script())
    job.wait_gate(30)
    os.killpg(launcher.pid, number) if number == signal.SIGINT else launcher.signal(number)
    assert launcher.wait() != 0
    job.check_nothing_left()
    assert job.status()["checkpoint_step"] == (30 if number == signal.SIGINT else 0)


def test_two_live_jobs_cannot_share_a_folder(new_job, etcd):
    job, other = new_job(etcd, gates=[5]), new_job(etcd)
    job.start(1, 1)
    job.wait_gate(5)
    other.dir = job.dir
    intruder = other.master()
    assert intruder.wait() == 2
    other.etcd = None
    launcher = other.run()
    assert launcher.wait() == 2
    assert all("Another job is running in" in process.output for process in (intruder, launcher))
    job.open_gate(5)
    job.finish()
    assert job.counts() == {2}


def test_a_job_goes_on_after_etcd_restarts_compacts_and_freezes(new_job, new_etcd, calm):
    etcd = new_etcd().start()
    job = new_job(etcd, sync=4, gates=[8, 16, 24])
    master, _, trainers = job.start(2, 2, "--checkpoint-interval", 0.05)

    job.wait_gate(8)
    etcd.kill()
    job.open_gate(8)
    master.says("cannot reach etcd")
    etcd.start()

    job.wait_gate(16)
    trainers[0].signal(signal.SIGSTOP)
    wait_until(lambda: trainers[0].pid not in job.pids("trainer"), "its lease to end")
    etcd.compact()
    trainers[0].signal(signal.SIGCONT)
    job.open_gate(16)

    job.wait_gate(24)
    etcd.processes[0].send_signal(signal.SIGSTOP)
    job.open_gate(24)
    time.sleep(5)  # the fault itself: an outage of more than two leases
    etcd.processes[0].send_signal(signal.SIGCONT)
    assert job.finish() == calm(4)


def test_a_job_goes_on_after_etcds_leader_dies(new_job, new_etcd, calm):
    etcd = new_etcd(members=3).start()
    leader = etcd.leader()
    # Everyone starts on the leader's endpoint, and has to move on from it.
    etcd.url = ",".join(etcd.endpoints[leader:] + etcd.endpoints[:leader])
    job = new_job(etcd, sync=4, gates=[10])
    job.start(2, 2, "--checkpoint-interval", 0.05)
    job.wait_gate(10)
    etcd.kill(leader)
    job.open_gate(10)
    assert job.finish() == calm(4)


def test_a_job_goes_on_after_etcd_loses_its_data(new_job, new_etcd, calm):
    etcd = new_etcd().start()
    job = new_job(etcd, sync=4, gates=[10])
    job.start(2, 2)
    job.wait_gate(10)
    etcd.close()
    etcd.start()
    job.open_gate(10)
    assert job.finish() == calm(4)
    assert job.status()["generation"] == 2


def test_a_full_quota_is_named_with_its_remedy(new_job, new_etcd):
    job = new_job(new_etcd(flags=["--quota-backend-bytes=200000"]).start())
    store = job.etcd.store("filler")
    with pytest.raises(StoreError, match="quota is full"):
        for number in range(1000):
            store.write(str(number), bytes(100_000))
    store.close()
    job.master().says("etcdctl alarm disarm")
