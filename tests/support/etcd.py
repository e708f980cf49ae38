"""A real etcd, of one member or several."""

import os
import shutil
import signal
import socket
import subprocess
from contextlib import closing
from pathlib import Path
from random import SystemRandom

from google.protobuf import empty_pb2, unknown_fields

from shoal.cluster.net import rpc
from shoal.cluster.net.tls import Certificates
from shoal.cluster.store.etcd import EtcdStore
from shoal.cluster.store.interface import StoreError
from shoal.proto import etcd_pb2
from tests.support.waiting import wait_until

_TOOLS = Path(__file__).parents[2] / ".tools" / "bin"


def free_port():
    """One below the range that the kernel hands out, so that it is still free after a restart."""
    while True:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port := SystemRandom().randrange(10_000, 32_000))):
                return port


class Etcd:
    def __init__(self, folder, members=1, host="127.0.0.1", flags=(), tls=None):
        """`tls` is what Authority.issue gives. Then every client needs a certificate too."""
        self._program = shutil.which("etcd", path=f"{os.environ['PATH']}{os.pathsep}{_TOOLS}")
        assert self._program, "the tests need an etcd server: run `make etcd`"
        self._folder, self._flags = Path(folder), tuple(flags)
        self._certificates = tls and Certificates("etcd", **tls)
        if tls:
            files = {"trusted-ca": tls["ca"], "cert": tls["cert"], "key": tls["key"]}
            self._flags += ("--client-cert-auth", *(f"--{n}-file={f}" for n, f in files.items()))
        self.endpoints = [f"{host}:{free_port()}" for _ in range(members)]
        self._peers = [f"http://127.0.0.1:{free_port()}" for _ in range(members)]
        self.url = ",".join(f"http{'s' * bool(tls)}://{endpoint}" for endpoint in self.endpoints)
        self.processes = {}

    def start(self):
        """Start the members that are not running, and wait until etcd answers."""
        self._folder.mkdir(parents=True, exist_ok=True)
        cluster = ",".join(f"m{number}={peer}" for number, peer in enumerate(self._peers))
        for number, peer in enumerate(self._peers):
            if number in self.processes:
                continue
            client = self.url.split(",")[number]
            flags = {
                "name": f"m{number}",
                "data-dir": self._folder / f"m{number}",
                "listen-client-urls": client,
                "advertise-client-urls": client,
                "listen-peer-urls": peer,
                "initial-advertise-peer-urls": peer,
                "initial-cluster": cluster,
                "heartbeat-interval": 10 if len(self._peers) == 1 else 50,
                "election-timeout": 100 if len(self._peers) == 1 else 500,
            }
            command = [self._program, *(f"--{name}={value}" for name, value in flags.items())]
            with (self._folder / f"m{number}.log").open("ab") as log:
                self.processes[number] = subprocess.Popen([*command, *self._flags], stderr=log)
        wait_until(self.revision, "etcd to answer")
        return self

    def store(self, job):
        return EtcdStore(self.endpoints, job, 5, self._certificates)

    def require_login(self, user, password):
        """That user may use Shoal's keys, and no others."""

        def call(method, *fields):
            self.call(self.endpoints[0], f"Auth/{method}", _message(*fields))

        for name in ("root", user):
            call("UserAdd", name.encode(), password.encode())
            call("RoleAdd", name.encode())
            call("UserGrantRole", name.encode(), name.encode())
        read_and_write = b"\x08\x02" + _message(b"", b"/shoal/", b"/shoal0")[2:]
        call("RoleGrantPermission", user.encode(), read_and_write)
        call("AuthEnable")

    def revision(self):
        with closing(self.store("")) as store:
            try:
                return store.read().revision
            except StoreError:
                return 0

    def leader(self):
        for number, endpoint in enumerate(self.endpoints):
            fields = _fields(self.call(endpoint, "Maintenance/Status", b""))
            if number in self.processes and _fields(fields[1])[2] == fields[4]:
                return number
        return None

    def compact(self):
        request = etcd_pb2.LeaseRequest(id=self.revision())  # field 1 is the revision
        self.call(self.endpoints[0], "KV/Compact", request.SerializeToString())

    def kill(self, number=0):
        process = self.processes.pop(number)
        process.kill()
        assert process.wait() == -signal.SIGKILL

    def close(self):
        for number in list(self.processes):
            self.kill(number)
        shutil.rmtree(self._folder, ignore_errors=True)

    def call(self, endpoint, method, request, metadata=()):
        credentials = self._certificates and self._certificates.for_channel()
        with rpc.open_channel(endpoint, credentials=credentials) as channel:
            send = channel.unary_unary(f"/etcdserverpb.{method}")
            return send(request, timeout=10, metadata=metadata)


def _message(*fields):
    """Of short fields of bytes, numbered from 1."""
    return b"".join(bytes([8 * n + 2, len(field)]) + field for n, field in enumerate(fields, 1))


def _fields(message):
    parsed = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
    return {field.field_number: field.data for field in parsed}
