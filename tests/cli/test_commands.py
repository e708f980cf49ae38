import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.support.processes import ROOT, SHOAL


def test_status_shows_a_running_and_an_ended_job_given_only_its_folder(new_job, etcd):
    job = new_job(etcd, gates=[80])
    del job.environment["SHOAL_TOKEN"]
    run = job.run("--trainers", 2, "--pservers", 2)
    job.wait_gate(80, trainers=2)
    job.etcd = None
    status = json.loads(job.command("status", "--json").output)
    assert (status["state"], status["epoch"], status["generation"]) == ("running", 1, 1)
    assert sorted(member["role"] for member in status["members"]) == [
        "master", "pserver", "pserver", "trainer", "trainer",
    ]  # fmt: skip
    children = psutil.Process(run.pid).children()
    assert {member["pid"] for member in status["members"]} == {child.pid for child in children}
    listening = [c.laddr.ip for p in children for c in p.net_connections() if c.status == "LISTEN"]
    assert [ip.removeprefix("::ffff:") for ip in listening] == ["127.0.0.1"] * 5
    assert status["trouble"] is None  # so it found the launcher's token
    assert (job.dir / ".shoal-token").stat().st_mode & 0o777 == 0o600
    token = (job.dir / ".shoal-token").read_text()
    assert {child.environ()["SHOAL_TOKEN"] for child in children} == {token}
    job.etcd = etcd
    job.trainer()  # with neither the token nor the folder
    job.wait_gate(80, trainers=3)
    job.etcd = None
    job.open_gate(80)
    job.finish()
    assert not (job.dir / ".shoal-token").exists()
    assert re.search(
        r"state +finished\nreason +max_epochs\nepoch +2\nstep +140", job.command("status").output
    )
    assert re.search(
        r"^epoch 2/2  step 140/140  loss \S+  [\d,]+ samples/s  0:00:00 left$", run.output, re.M
    )
    assert "\x1b" not in run.output


def test_a_terminal_shows_a_bar(new_job):
    job = new_job()
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    process = subprocess.Popen([sys.executable, *job.script()], stderr=theirs, env=environment)
    os.close(theirs)
    screen = b""
    with suppress(OSError):  # how Linux says that the other end has closed
        while more := os.read(ours, 1 << 16):
            screen += more
    assert process.wait() == 0
    assert re.search(r"epoch 2/2 .*━.* loss \S+  [\d,]+ samples/s  0:00:00 left", screen.decode())


def test_a_scripts_arguments_and_neighbours_are_its_own(new_job):
    job = new_job()
    (job.folder / "trainer.py").write_text("NAME = 'mine'")
    (job.folder / "yaml.py").write_text("raise SystemExit('this is not PyYAML')")
    script = job.folder / "my script.py"
    script.write_text(
        "import sys, trainer\nprint(trainer.NAME, __name__, sys.argv[1:])\nsys.exit('bye')"
    )
    arguments = ["run", "--dir", job.dir, script, "--dir", "a b", "--", "--help", "$x"]
    run = job.spawn("run", arguments, command=[sys.executable, "-P", "-m", "shoal"])
    assert run.wait() == 2
    assert "mine __main__ ['--dir', 'a b', '--', '--help', '$x']" in run.output
    assert run.output.count("bye") == 1
    job.check_nothing_left()


def test_a_script_that_raises_before_the_job_is_not_restarted(new_job):
    job = new_job()
    (script := job.folder / "bad.py").write_text(
        "import shoal\nshoal.Dataset('no-*', batch_size=1)"
    )
    run = job.run(script=[script])
    assert run.wait() == 2
    assert run.output.count("No file matches 'no-*'") == 1
    job.check_nothing_left()


def test_shoal_run_shows_the_users_traceback_once(new_job):
    job = new_job(raising_record=20)
    run = job.run("--trainers", 2)
    assert run.wait() == 1
    assert run.output.count('raise ArithmeticError("the model cannot take this record")') == 1
    job.check_nothing_left()


@pytest.mark.parametrize("how", ["run", "python"])
def test_the_job_stops_when_every_loop_has_been_left_and_goes_on_in_the_next_run(new_job, how):
    job = new_job(own_loop=True, break_at=10)
    job.environment["SHOAL_LEASE_TTL"] = 1000
    job.run() if how == "run" else job.python(*job.script())
    job.finish()
    assert (job.status()["reason"], job.status()["step"]) == ("stopped", 10)
    job.options = {}
    job.run()
    job.finish()
    assert job.counts() == {2}


def test_a_script_may_go_on_for_long_after_a_job_that_had_already_finished(new_job):
    job = new_job()
    job.start(1, 1)
    job.finish()
    job.options["linger"] = True
    run = job.run("--trainers", 2)
    job.wait_gate("end", trainers=2)
    assert len(psutil.Process(run.pid).children()) == 4, "the script may still begin another fit"
    assert sum(result["zero"] for result in job.results()) == 2  # one in each run
    job.open_gate("end")
    job.finish()
    assert "starting another" not in run.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "missing.py"], "There is no script 'missing.py'"),
        (["run", "--config", "c.yaml", __file__], "unknown key 'shards'"),
        (["run", "--dir", "c.yaml/job", __file__], "Cannot write to the job's folder"),
        (["run", "--trainers", "0", __file__], "--trainers must be a whole number"),
        (["master", "--etcd", "127.0.0.1:1", "--job", "j"], "Pass --dir DIR"),
        (["pserver", "--etcd", "127.0.0.1:1"], "--job NAME"),
        (["status", "--dir", "."], "holds no job"),
        (["scale", "--dir", "."], "--pservers N"),
        (["master", "--metrics", "9100"], "--metrics must be HOST, HOST:PORT"),
        (["run", "--advertise", "host:1", __file__], "cannot share a port"),
    ],
)
def test_bad_input(tmp_path, arguments, message):
    (tmp_path / "c.yaml").write_text("shards: 2")
    done = subprocess.run([*SHOAL, *arguments], capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    assert message in done.stderr


def figure(name, output):
    return float(re.search(f"{name} (\\S+)", output)[1])


def test_the_demo(new_job):
    run = new_job().run("--trainers", 2, "--pservers", 2, script=[ROOT / "examples/digits.py"])
    assert run.wait() == 0
    assert figure("test accuracy", run.output) >= 0.95


@pytest.mark.slow
def test_the_housing_example(new_job, real_data):
    run = new_job().python(ROOT / "examples/housing.py", real_data / "housing/housing.data")
    assert run.wait() == 0
    assert figure("training MSE", run.output) <= 24


def break_the_election():
    from shoal.master import process

    process.campaign = None


def test_a_masters_crash_does_not_look_like_a_failed_job(new_job):
    master = new_job().master(1, "--log-format", "json", fault=break_the_election)
    assert master.wait() == 70
    assert "TypeError" in json.loads(master.output)["message"]
