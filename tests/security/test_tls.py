from contextlib import closing
from dataclasses import replace

import grpc
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from shoal import ShoalError
from shoal.cluster.net import rpc
from shoal.cluster.net.access import Access
from shoal.job.stores import open_store
from shoal.process.settings import Settings
from shoal.proto import etcd_pb2
from tests.support.certificates import Authority, write_key
from tests.support.waiting import wait_until


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path)


@pytest.fixture
def strict_etcd(new_etcd, authority, tmp_path):
    """It wants TLS, a certificate and a password, and its tokens last 2 s."""
    key = write_key(tmp_path / "jwt.key", ec.generate_private_key(ec.SECP256R1()))
    flags = [f"--auth-token=jwt,priv-key={key},sign-method=ES256,ttl=2s", "--bcrypt-cost=4"]
    etcd = new_etcd(tls=authority.issue("etcd"), flags=flags).start()
    etcd.require_login("trains", "pass word")
    return etcd


def test_a_job_with_mutual_tls_outlives_its_etcd_token(new_job, strict_etcd, authority, calm):
    job, etcd = new_job(strict_etcd, sync=4, gates=[5]), strict_etcd
    job.environment |= authority.variables("TLS") | authority.variables("ETCD", name="client")
    job.environment |= {"SHOAL_ETCD_USER": "trains", "SHOAL_ETCD_PASSWORD": "pass word"}
    job.start(1, 1, "--transport", "tcp")
    job.wait_gate(5)
    assert "grpc" in {member["lane"] for member in job.status()["members"]}, "TCP has no TLS"

    login = etcd_pb2.AuthenticateRequest(name="trains", password="pass word").SerializeToString()
    answer = etcd.call(etcd.endpoints[0], "Auth/Authenticate", login)
    token = [("token", etcd_pb2.AuthenticateResponse.FromString(answer).token)]

    def expired():
        read = etcd_pb2.RangeRequest(key=b"/shoal/x").SerializeToString()
        try:
            etcd.call(etcd.endpoints[0], "KV/Range", read, token)
        except grpc.RpcError as error:
            return "invalid auth token" in error.details()

    assert not expired()
    wait_until(expired, "a token that is younger than the roles' to expire")

    master = job.member("master")
    no_certificate = grpc.ssl_channel_credentials(authority.path.read_bytes())
    for credentials in (None, no_certificate):
        with rpc.open_channel(master.address, credentials=credentials, name="shoal") as channel:
            call = channel.unary_unary("/grpc.health.v1.Health/Check").future(b"")
            assert call.code() == grpc.StatusCode.UNAVAILABLE
    assert job.spawn("health", ["health", "--listen", master.address]).wait() == 0
    assert job.status()["trouble"] is None
    job.open_gate(5)
    assert job.finish() == calm(4)
    assert "etcd" not in job.logs() and "pass word" not in job.logs()


def test_what_etcd_refuses_is_named_at_once(strict_etcd, authority, tmp_path):
    def flags(**how):
        return {f"etcd_{part}": path for part, path in authority.issue(**how).items()}

    good = Settings.load({"etcd": strict_etcd.url, "job": "j", "etcd_user": "trains"} | flags())
    good = replace(good, etcd_password="pass word")
    with closing(open_store(good)) as store:
        assert store.write("a", b"")
    other = Authority(tmp_path).issue()
    for changes, message in [
        ({"etcd_password": "wrong"}, "etcd refuses the user or password"),
        ({"etcd_password": ""}, "Give both --etcd-user and a password"),
        ({"etcd_password": "", "etcd_user": None}, "etcd refuses this user"),
        ({"etcd_ca": other["ca"]}, "its certificate is refused .* --etcd-ca"),
        (
            {"etcd_cert": other["cert"], "etcd_key": other["key"]},
            "refuses this process's certificate",
        ),
        ({"etcd_cert": None, "etcd_key": None}, "refuses this process's certificate"),
        (flags(seconds=-60), "certificate .* has expired"),
        ({"etcd": good.etcd.replace("127.0.0.1", "localhost")}, "not valid for 'localhost'"),
        ({"etcd": good.etcd.removeprefix("https://")}, "Begin --etcd with https://"),
    ]:
        with pytest.raises(ShoalError, match=message):
            open_store(replace(good, **changes))


def test_a_role_with_a_bad_certificate_of_its_own_is_refused(authority, tmp_path):
    good, other = authority.issue(), Authority(tmp_path).issue()
    for files, message in [
        (authority.issue(seconds=-60), "certificate has expired"),
        (authority.issue("elsewhere"), "not valid for 'shoal'"),
        (good | {"ca": other["ca"]}, "unable to get local issuer certificate"),
        (good | {"key": other["key"]}, "the key is another certificate's"),
        (good | {"cert": __file__}, "it is not PEM"),
        (good | {"ca": "missing.pem"}, "missing.pem': No such file"),
        (good | {"key": None}, "needs all of"),
    ]:
        with pytest.raises(ShoalError, match=message):
            Access(Settings.load({f"tls_{part}": path for part, path in files.items()}))


def test_a_peers_wrong_or_expired_certificate_is_named(new_job, authority, tmp_path):
    job = new_job()
    plain, ours = dict(job.environment), authority.variables("TLS")
    job.environment = plain | ours
    job.master()
    job.pserver()
    job.wait_status("a master", lambda status: "master" not in status["waiting_for"])
    job.environment = plain
    bare = job.trainer()
    job.environment = plain | Authority(tmp_path).variables("TLS")
    foreign = job.trainer()
    bare.says("only it has a TLS certificate")
    foreign.says("Renew it, or check --tls-ca")

    # The servers' files are replaced under them, as a renewal would, but by an old certificate.
    expired = authority.issue(seconds=-60)
    for part in ("key", "cert"):
        ours[f"SHOAL_TLS_{part.upper()}"].write_bytes(expired[part].read_bytes())
    job.environment = plain | authority.variables("TLS")
    job.trainer().says("its certificate is refused (certificate has expired)")


@pytest.mark.parametrize("kind", ["Ed25519", "P-521"])
def test_a_key_that_grpc_cannot_use_is_refused_by_name(authority, kind):
    key = (
        ec.generate_private_key(ec.SECP521R1()) if kind == "P-521" else Ed25519PrivateKey.generate()
    )
    with pytest.raises(ShoalError, match=kind):
        Access(Settings.load({f"tls_{n}": path for n, path in authority.issue(key=key).items()}))
