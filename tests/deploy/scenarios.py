"""What happens to a deployment. Each runs in the process that `cluster.play` makes."""

import re
from pathlib import Path

from tests.deploy.tools import call, run
from tests.support.waiting import wait_until

DEMO_EPOCHS, EPOCH_STEPS = 20, 45
PASSWORD = "only for this test"


def start_etcd(cluster):
    if "token" in cluster.containers:
        assert cluster.start("token").wait() == 0
    cluster.wait_healthy(etcd := cluster.start("etcd"))
    return etcd


def start_servers(cluster):
    """Returns the masters and then the shards, once their probes pass."""
    for role in ("master", "pserver", "trainer"):
        cluster.containers[role].environment["SHOAL_LEASE_TTL"] = "2"  # not 10 s of waiting
    servers = cluster.up("master") + cluster.up("pserver")
    for server in servers:
        cluster.wait_healthy(server)
    return servers


def job_folder(cluster):
    master = cluster.containers["master"]
    return master.mounts["/shoal"] / Path(master.environment["SHOAL_DIR"]).relative_to("/shoal")


def finish(cluster, tasks):
    wait_until(lambda: not all(task.running for task in tasks), "the job to end", timeout=180)
    for task in sorted(tasks, key=lambda task: task.running):
        assert task.wait() == 0, f"{task.log.name}:\n{task.output}"
    if (folder := cluster.containers["master"].environment["SHOAL_DIR"]).startswith("s3://"):
        assert "latest" in cluster.console("shoal", "checkpoints", folder)
    else:
        assert (job_folder(cluster) / "model.safetensors").exists()
    status = cluster.status()
    assert status["state"] == "finished"
    return status


def calm(cluster):
    start_etcd(cluster)
    finish(cluster, start_servers(cluster) + cluster.up("trainer"))


def demo_on_an_etcd_with_users(cluster):
    etcd = start_etcd(cluster)
    settings = cluster.containers["master"].environment
    authority = etcd.container.mounts["/etc/shoal/tls"] / "ca.crt"
    etcdctl = ["etcdctl", "--endpoints", settings["SHOAL_ETCD"], "--cacert", authority]
    for user in ("root", settings["SHOAL_ETCD_USER"]):
        call(*etcdctl, "user", "add", f"{user}:{PASSWORD}")
        call(*etcdctl, "role", "add", user)
        call(*etcdctl, "user", "grant-role", user, user)
    call(*etcdctl, "role", "grant-permission", user, "--prefix", "readwrite", "/shoal/")
    call(*etcdctl, "auth", "enable")
    assert run(*etcdctl, "get", "/shoal/").returncode
    status = finish(cluster, start_servers(cluster) + cluster.up("trainer"))
    assert status["step"] == DEMO_EPOCHS * EPOCH_STEPS


def short_demo_in_a_bucket(cluster):
    cluster.containers["bucket"].command.insert(0, "weed")  # the image's entry point
    cluster.wait_healthy(cluster.start("bucket"))
    for container in cluster.containers.values():
        assert "/shoal" not in container.mounts
        container.environment["AWS_EC2_METADATA_DISABLED"] = "true"
    short_demo_with_a_shard_replaced(cluster)


def short_demo_with_a_shard_replaced(cluster):
    cluster.containers["trainer"].command += ["--epochs", "8"]
    demo_with_a_shard_replaced(cluster, epochs=8)


def demo_with_a_shard_replaced(cluster, epochs=DEMO_EPOCHS):
    start_etcd(cluster)
    servers = start_servers(cluster)
    trainers = cluster.up("trainer")
    assert len(trainers) == 2

    def training():
        assert all(trainer.running for trainer in trainers)
        return any("epoch" in trainer.output for trainer in trainers)

    wait_until(training, "the first epoch")
    shards = [m for m in cluster.status()["members"] if m["role"] == "pserver" and not m["standby"]]
    victim = next(s for s in servers if shards[0]["address"].startswith(f"{s.host.address}:"))
    victim.kill()
    victim.host.unplug()
    replacement = cluster.start("pserver")
    assert replacement.host.address != victim.host.address

    tasks = [task for task in (*servers, replacement, *trainers) if task is not victim]
    status = finish(cluster, tasks)
    assert (status["step"], status["pservers"]) == (epochs * EPOCH_STEPS, 2)
    said = "".join(task.output for task in tasks)
    assert "a shard is gone" in said
    assert float(re.search(r"test accuracy (\S+)", said)[1]) > 0.9
    token = (servers[0].container.mounts["/etc/shoal/token"] / "token").read_text().strip()
    assert len(token) >= 32
    assert token not in said

    cluster.console("shoal", "clean")
    assert cluster.status()["state"] != "finished"


def demo_and_kernels(cluster):
    """In the image, where numba tells what it does with its cache."""
    demo_with_a_shard_replaced(cluster)
    precompile = "python", "-m", "shoal.pserver.precompile"
    said = cluster.console(*precompile)
    assert "data loaded" in said and "data saved" not in said
    # As on a CPU that the image has no kernels for.
    assert "data saved" in cluster.console("env", "NUMBA_CPU_NAME=generic", *precompile)
    assert "Read-only" in cluster.console("sh", "-c", "! touch /opt/env/file")
