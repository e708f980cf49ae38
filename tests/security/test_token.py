import json
import os
import socket
from contextlib import closing
from functools import partial
from pathlib import Path

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from shoal import ShoalError
from shoal.cluster.net import rpc
from shoal.cluster.net.access import ADDRESSEE, PROOF, new_token, proof_for
from shoal.lane.headers import decode_reply
from shoal.process.settings import Settings
from shoal.proto import pserver_pb2 as pb
from shoal.proto.job_pb2 import Member
from tests.support.etcd import free_port
from tests.support.links import Relay
from tests.support.unix_lane import ring


def note_methods(path):
    """Has a role list what it registers with gRPC, by either way there is."""
    from grpc._server import _Server

    def add_generic(server, handlers):
        with path.open("a") as file:
            file.writelines(f"{name}\n" for each in handlers for name in each._method_handlers)
        generic(server, handlers)

    def add_registered(server, service, handlers):
        with path.open("a") as file:
            file.writelines(f"/{service}/{name}\n" for name in handlers)
        registered(server, service, handlers)

    generic, registered = _Server.add_generic_rpc_handlers, _Server.add_registered_method_handlers
    _Server.add_generic_rpc_handlers = add_generic
    _Server.add_registered_method_handlers = add_registered


def code_of(member, method, metadata):
    with rpc.open_channel(member.address) as channel:
        call = channel.stream_stream(method)(iter([b""]), metadata=metadata, timeout=30)
        try:
            next(call, None)
        except grpc.RpcError as error:
            return error.code()
        return grpc.StatusCode.OK


def refusal_of(name, fence):
    with ring(name, fence, 64, lambda _: os.memfd_create("unsealed")) as (_, replies):
        return decode_reply(replies.header()).refusal


def test_only_health_checks_are_open_and_the_token_shows_nowhere(new_job, etcd):
    job, port = new_job(etcd, gates=[5]), free_port()
    token, lists = (
        job.environment["SHOAL_TOKEN"],
        {r: job.folder / r for r in ("master", "pserver")},
    )
    with closing(Relay(port)) as relay:
        job.master(fault=partial(note_methods, lists["master"]))
        flags = "--listen", f"127.0.0.1:{port}", "--advertise", relay.address
        job.pserver(*flags, fault=partial(note_methods, lists["pserver"]))
        job.trainer()
        job.wait_gate(5)

        tried = set()
        for role, path in lists.items():
            member = job.member(role)
            moved = Member(id=member.id, address="127.0.0.1:1")
            wrong = [proof_for("wrong", member), proof_for(token, moved), "", "x" * 64]
            for method in sorted(set(path.read_text().split())):
                tried.add(method.rpartition("/")[2])
                codes = {code_of(member, method, [(PROOF, proof)]) for proof in wrong}
                codes.add(code_of(member, method, [(ADDRESSEE, member.id)]))
                codes.add(code_of(member, method, []))
                is_health = method.startswith("/grpc.health.v1.Health/")
                assert codes == {
                    grpc.StatusCode.OK if is_health else grpc.StatusCode.UNAUTHENTICATED
                }
                right = [(PROOF, proof_for(token, member))]
                assert code_of(member, method, right) != grpc.StatusCode.UNAUTHENTICATED
            with rpc.open_channel(member.address) as channel:
                reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
                assert reply.status == reply.SERVING
        assert tried >= {"Join", "Status", "Load", "Exchange", "Check", "Watch"}

        shard = job.member("pserver")
        fence, proof = pb.Fence(shard=shard.id, generation=1), proof_for(token, shard)
        with rpc.open_channel(shard.address) as channel:
            ask = channel.unary_unary("/shoal.Shard/Doorbell")
            answer = ask(fence.SerializeToString(), metadata=[(PROOF, proof)])
        name = pb.DoorbellReply.FromString(answer).socket
        for fence.proof in ("", "é", proof[:-1]):
            assert "token is missing or wrong" in refusal_of(name, fence)
        fence.proof = proof
        assert "not sealed" in refusal_of(name, fence)  # which is checked after the token

        assert job.spawn("health", ["health", "--listen", f"0.0.0.0:{port}"]).wait() == 0
        job.environment["SHOAL_TOKEN"] = "another"
        stranger = job.trainer()
        assert stranger.wait() == 2
        assert "the token is missing or wrong" in stranger.output
        assert "the token is missing or wrong" in job.command("status").output
        job.environment["SHOAL_TOKEN"] = token

        shown = [json.dumps(job.status()), repr(job.settings()), repr(job.view().snapshot)]
        shown += [str(psutil.Process(p.pid).cmdline()) for p in job.processes if p.running]
        job.open_gate(5)
        job.finish()
    assert job.spawn("health", ["health", "--listen", f"127.0.0.1:{port}"]).wait() == 1
    stored = [path.read_bytes() for path in job.folder.rglob("*") if path.is_file()]
    assert not [text for text in (*shown, *map(str, stored), str(relay.sent)) if token in text]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_shared_memory_is_refused_to_another_user_with_the_token():
    from shoal.pserver.lanes.unix import UnixServer
    from shoal.pserver.shard import Shard

    name = UnixServer(Shard("id"), lambda: "proof").name
    with socket.socket(socket.AF_UNIX) as doorbell:
        if not (child := os.fork()):
            try:
                os.setuid(65534)
                doorbell.connect("\0" + name)
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        doorbell.settimeout(60)  # the shard's own user would be waited for
        assert doorbell.recv(1) == b""


def test_a_shard_with_another_token_is_named(new_job):
    job = new_job(epochs=1)
    job.master()
    trainer, token = job.trainer(), job.environment["SHOAL_TOKEN"]
    job.environment["SHOAL_TOKEN"] = "another"
    stranger = job.pserver()
    job.environment["SHOAL_TOKEN"] = token
    trainer.says("the token is missing or wrong")
    stranger.says("refuses a caller whose token")
    stranger.kill()
    job.pserver()
    job.finish()


@pytest.mark.parametrize("role", ["master", "pserver"])
def test_listening_beyond_loopback_needs_a_token(new_job, role):
    job = new_job()
    del job.environment["SHOAL_TOKEN"]
    for host in ("0.0.0.0", "[::]", "192.0.2.1"):
        refused = job.spawn(role, [role, "--dir", job.dir, "--listen", host])
        assert refused.wait() == 2
        assert "with no token" in refused.output and "--insecure" in refused.output


def test_roles_on_loopback_need_no_token_but_take_a_launchers(new_job):
    job = new_job(epochs=1, gates=[5])
    del job.environment["SHOAL_TOKEN"]
    job.start(1, 1)
    job.wait_gate(5)
    call = job.member("pserver"), "/shoal.Shard/Measure", []
    assert code_of(*call) != grpc.StatusCode.UNAUTHENTICATED
    with new_token(job.dir):
        assert code_of(*call) == grpc.StatusCode.UNAUTHENTICATED
    job.open_gate(5)
    job.finish()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["sécret", "sécret\n", " sécret \r\n\r\n"])
def test_a_token_file_as_people_save_it(monkeypatch, encoding, text):
    Path("token").write_bytes(text.encode(encoding))
    monkeypatch.setenv("SHOAL_TOKEN", "the variable")
    assert Settings.load({"token_file": "token"}).token == "sécret"
    assert Settings.load().token == "the variable"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"token_file": "missing"}, "Cannot read .*missing"),
        ({"token_file": "/dev/null"}, "must hold a secret"),
        ({"token_file": "/dev/zero"}, "must hold a secret"),
        ({"etcd": "https://user:hush@host"}, "must not hold a user or password"),
    ],
)
def test_bad_secrets_are_named_and_not_repeated(flags, message):
    with pytest.raises(ShoalError, match=message) as raised:
        Settings.load(flags)
    assert "hush" not in str(raised.value)
