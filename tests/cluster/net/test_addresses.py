import socket
import sys

import pytest

from shoal.cluster.net import addresses
from shoal.process.settings import Settings
from tests.chaos.hosts import isolated
from tests.deploy.tools import call, need, run
from tests.support.etcd import free_port
from tests.support.processes import ROOT


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize(
    ("given", "parsed"), [("::", "[::]:0"), ("fd00::1", "[fd00::1]:0"), ("[::1]:7", "[::1]:7")]
)
def test_ipv6_with_and_without_brackets(given, parsed):
    assert Settings.load({"advertise": given}).advertise == parsed
    assert addresses.join(*addresses.split(parsed)) == parsed


@pytest.mark.parametrize(
    ("host", "local"),
    [("127.0.0.2", True), ("localhost", True), ("::1", True), ("0.0.0.0", False), ("::", False)],
)
def test_what_counts_as_loopback(host, local):
    assert addresses.is_loopback(host) == local


@pytest.mark.skipif(not has_ipv6(), reason="this machine has no IPv6")
def test_a_job_on_ipv6(new_job, new_etcd):
    job = new_job(new_etcd(host="[::1]").start(), epochs=1)
    job.environment |= {"SHOAL_LISTEN": "::1", "SHOAL_TRANSPORT": "grpc", "SHOAL_METRICS": "::1"}
    job.start(1, 1)
    job.finish()
    assert job.member("pserver").address.startswith("[::1]:")
    assert job.counts() == {1}


def test_a_stranger_under_a_dead_shards_address_is_left_alone(new_job, etcd):
    job, other, address = new_job(etcd, gates=[20]), new_job(etcd), f"127.0.0.1:{free_port()}"
    job.master(1, "--transport", "grpc")
    shard, trainer = job.pserver("--listen", address, "--lease-ttl", 1000), job.trainer()
    job.wait_gate(20)
    lease = job.view().snapshot.entries[f"members/{job.member('pserver').id}"].lease
    shard.kill()
    other.pserver("--listen", address)
    job.open_gate(20)
    trainer.says("another process now has this address")
    other.master()
    other.trainer()
    job.pserver()
    store = etcd.store(job.name)
    store.revoke(lease)
    store.close()
    for each in (job, other):
        each.finish()
        assert each.counts() == {2}


@pytest.mark.skipif(not has_ipv6(), reason="this machine has no IPv6")
def test_a_wildcard_becomes_the_address_toward_etcd_or_else_of_the_default_route():
    need("ip", "unshare")
    if run(*isolated(["true"])).returncode:
        pytest.skip("this user cannot make network namespaces")
    host = """
        ip link set lo up; ip link add v0 type veth peer name v1
        ip link set v0 up; ip link set v1 up
        ip addr add 10.1.0.5/24 dev v0; ip addr add 10.2.0.5/24 dev v1; ip route add default dev v0
        ip addr add fd00::5/64 dev v1 nodad; exec "$0" -c "$1"
    """
    script = """if True:
        from shoal.cluster.net.addresses import reachable, Settings
        for host, etcd in [("0.0.0.0", "10.2.0.9"), ("::", "[fd00::9]"), ("0.0.0.0", "127.0.0.1")]:
            print(reachable(host, Settings.load({"etcd": etcd})))
    """
    found = call(*isolated(["sh", "-ec", host, sys.executable, script]), cwd=ROOT)
    assert found.split() == ["10.2.0.5", "fd00::5", "10.1.0.5"]
