import json
import os
import signal

import psutil
import pytest

from shoal.launch.slurm import tasks_before, with_slurm
from shoal.process import cgroups
from shoal.process.settings import Settings
from tests.deploy.tools import need
from tests.support.processes import ROOT
from tests.support.slurm import PROGRAMS, Slurm
from tests.support.waiting import wait_until

STEP = {
    "JOB_ID": 7,
    "STEP_ID": 0,
    "STEP_NUM_TASKS": 4,
    "PROCID": 3,
    "LOCALID": 1,
    "CPUS_PER_TASK": 1,
}


def in_step(monkeypatch, **changes):
    for name, value in (STEP | changes).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))


def test_a_task_is_a_node_and_each_step_has_a_folder_of_its_own(monkeypatch):
    in_step(monkeypatch)
    first = with_slurm(Settings())
    assert (first.nodes, first.node_rank, tasks_before(), cgroups.cores()) == (4, 3, 1, 1)
    assert with_slurm(Settings()).dir == first.dir
    in_step(monkeypatch, STEP_ID=1)
    assert with_slurm(Settings()).dir != first.dir
    assert with_slurm(Settings(nodes=1)) == Settings(nodes=1)
    in_step(monkeypatch, STEP_NUM_TASKS=1, PROCID=0)  # a shell, perhaps, that runs many jobs
    assert with_slurm(Settings()).dir != with_slurm(Settings()).dir


@pytest.mark.parametrize("step", ["", 4294967290])
def test_a_batch_script_or_a_shell_of_salloc_is_one_machine(monkeypatch, step):
    in_step(monkeypatch, STEP_ID=step)
    assert with_slurm(Settings()) == Settings()


@pytest.fixture
def slurm_programs():
    need(*PROGRAMS)


@pytest.mark.slow
@pytest.mark.isolated
@pytest.mark.usefixtures("slurm_programs")
def test_a_requeued_job_goes_on_from_where_it_was_and_gives_the_same_bytes(new_job, calm, hosts):
    job = new_job(sync=3, gates=[10, 25])
    del job.environment["SHOAL_TOKEN"]
    slurm, output = Slurm(job.folder / "slurm", hosts[:2]), job.folder / "slurm-1.out"
    flags = ["--dir", job.dir, "--pservers", 2, "--checkpoint-interval", 1000, *job.script()]
    submit = ["sbatch", "--parsable", ROOT / "deploy/slurm.sbatch", *flags]
    os.environ.pop("OMP_NUM_THREADS")
    number = slurm.call(*submit, cwd=job.folder, env=job.environment)
    try:
        pids = job.wait_gate(10)
        assert psutil.Process(pids[0]).environ()["OMP_NUM_THREADS"] == "1"
        job.wait_status("both nodes", lambda status: len(status["members"]) == 6)
        status = json.loads(job.command("status", "--json").output)  # as on a login node
        shards = [member["host"] for member in status["members"] if member["role"] == "pserver"]
        assert (sorted(shards), status["trouble"]) == (["host0", "host1"], None)
        assert (job.dir / ".shoal-token").stat().st_mode & 0o777 == 0o600

        slurm.call("scontrol", "requeue", number)
        wait_until(lambda: not any(map(psutil.pid_exists, pids)), "the trainers to end")
        assert job.wait_checkpoint() == 10
        job.open_gate(10)
        pids = job.wait_gate(25)
        script = [p for p in job.descendants() if p.name() == "slurm_script"]
        script[0].send_signal(signal.SIGUSR1)  # as Slurm sends before the time limit
        assert job.wait_checkpoint(after=10) == 25
        job.open_gate(25)
        ended = slurm.wait_ended(number)
    finally:
        print(output.read_text(), (job.folder / "slurm/daemons.log").read_text()[-3000:])
    assert all(text in ended for text in ("JobState=COMPLETED", "Restarts=2")), ended
    assert job.finish() == calm(3)
