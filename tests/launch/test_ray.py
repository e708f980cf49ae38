"""`shoal run --ray` on a real cluster, with one of Ray's nodes on each host."""

import secrets
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.chaos.hosts import HUB
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.isolated]

ADDRESS = f"{HUB}:6379"


@pytest.fixture(autouse=True)
def own_ray(monkeypatch):
    pytest.importorskip("ray")
    variables = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_TMPDIR": f"/tmp/ray-{secrets.token_hex(2)}",  # its sockets' paths must be short
        "RAY_DEDUP_LOGS": "0",
        "RAY_AUTH_TOKEN": secrets.token_hex(),  # or Ray looks for one in the home folder
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def start_ray(host=None):
    """The head, which has no room for trainers, or else a node with room for one."""
    head = ["--head", "--include-dashboard=false", "--disable-usage-stats", "--num-cpus=0"]
    place = [f"--address={ADDRESS}", "--num-cpus=1"] if host else head
    place += [
        f"--node-ip-address={host.address if host else HUB}",
        "--object-store-memory=80000000",
    ]
    command = [*(host.inside if host else ()), sys.executable, "-m", "ray.scripts.scripts", "start"]
    subprocess.run([*command, *place], check=True)


def kill_all_on(host):
    """All but what holds its namespaces, as when a machine is taken away."""
    killed = 0
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if host.has(process.pid) and process.name() != "cat":
                process.kill()
                killed += 1
    assert killed > 3


def hosts_of(status, role):
    return sorted(member["host"] for member in status["members"] if member["role"] == role)


def test_ray_replaces_a_killed_machine_and_ctrl_c_saves(new_job, calm, hosts):
    job = new_job(sync=3, gates=[10, 20, 30])
    del job.environment["SHOAL_TOKEN"]
    job.environment["SHOAL_LEASE_TTL"] = 5
    flags = ["--ray", ADDRESS, "--trainers", 2, "--pservers", 2, "--checkpoint-interval", 1000]
    start_ray()
    start_ray(hosts[0])
    run = job.run(*flags)
    (pid,) = job.wait_gate(10)  # with the one trainer that there is room for
    assert "runtime_resources" in psutil.Process(pid).cwd()
    start_ray(hosts[1])
    job.wait_status("a trainer to join", lambda s: hosts_of(s, "trainer") == ["host0", "host1"])

    start_ray(hosts[2])
    kill_all_on(hosts[0])
    job.open_gate(10)
    job.wait_status("its replacement", lambda s: hosts_of(s, "trainer") == ["host1", "host2"])
    job.wait_gate(20)
    run.signal(signal.SIGINT)
    assert (run.wait(), job.status()["checkpoint_step"]) == (130, 20)
    assert not job.status()["members"]

    job.open_gate(20)
    run = job.run(*flags)
    job.wait_gate(30)
    job.command("scale", "--trainers", 3)  # for which there is never room
    job.open_gate(30)
    assert job.finish() == calm(3)
    assert "the job finished at step 48" in run.output


def test_a_scripts_error_and_a_stop_end_the_command(new_job, hosts):
    job = new_job(epochs=10_000, batch_seconds=0.02)
    start_ray()
    start_ray(hosts[0])
    flags = ["--ray", ADDRESS, "--trainers", 2, "--pservers", 3]
    (job.folder / "code").mkdir()
    (script := job.folder / "code/bad.py").write_text("print('mine'); raise ValueError('a typo')")
    run = job.run(*flags, script=[script])
    assert (run.wait(), "mine" in run.output, "ValueError: a typo" in run.output) == (2, True, True)

    run = job.run(*flags)
    job.wait_status("steps", lambda status: status["state"] == "running" and status["step"])
    wait_until(lambda: len(job.view().nodes) == 3, "a node for the third shard")
    assert job.command("stop").wait() == 0
    assert run.wait() == 0
    assert (job.status()["reason"], job.status()["members"]) == ("stopped", [])


def test_a_wrong_address_token_or_resource_is_named(new_job, hosts):
    def refusal(*flags):
        run = job.run("--ray", *flags)
        assert run.wait() == 2
        return run.output

    job = new_job()
    job.environment["RAY_py_gcs_connect_timeout_s"] = 5
    assert f"Cannot start on the Ray cluster '{ADDRESS}'" in refusal(ADDRESS)
    start_ray()
    assert "Ray refuses --ray-resources" in refusal("auto", "--ray-resources", "memory=1")
    job.environment["RAY_AUTH_TOKEN"] = "another"
    assert "token is missing or incorrect" in refusal("auto")
