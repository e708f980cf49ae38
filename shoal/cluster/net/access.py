"""What a process shows to call the job's other members: the token's proof, and its certificate.

The token itself never travels. A proof holds for one member at one address, so a stranger who gets
that address, or puts another in the store, learns nothing that opens a live process.
"""

import hmac
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

import grpc

from shoal.cluster.net import rpc
from shoal.cluster.net.tls import Certificates
from shoal.errors import ShoalError, as_storage_error
from shoal.files import local_side, location
from shoal.process.settings import Settings, read_secret
from shoal.proto.job_pb2 import Member

ADDRESSEE, PROOF = "shoal-addressee", "shoal-proof"
TOKEN_REMEDY = "Give every role the same SHOAL_TOKEN or --token-file"
WRONG_TOKEN = f"the token is missing or wrong. {TOKEN_REMEDY}, and end any that has another"
_TOKEN_FILE = ".shoal-token"


def proof_for(token: str, member: Member) -> str:
    text = f"{member.id} {member.address}".encode()
    return hmac.new(os.fsencode(token), text, "sha256").hexdigest() if token else ""


def proves(given: str | bytes, expected: str) -> bool:
    """A process that has no token expects nothing."""
    raw = given.encode() if isinstance(given, str) else given
    return not expected or hmac.compare_digest(raw, expected.encode())


@contextmanager
def new_token(job_dir: Path) -> Iterator[str]:
    """A launcher's own. It is in the job's folder meanwhile, for this user's other commands."""
    token, path = secrets.token_hex(32), job_dir / _TOKEN_FILE
    path.unlink(missing_ok=True)
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(token)
        yield token
    finally:
        path.unlink(missing_ok=True)


def shared_token(job_dir: Path) -> str:
    """That of a job's nodes. The first to come makes it, and it stays, since they come and go."""
    with as_storage_error("the job's folder"), NamedTemporaryFile("w", dir=job_dir) as draft:
        print(secrets.token_hex(32), file=draft, flush=True)
        with suppress(FileExistsError):
            os.link(draft.name, job_dir / _TOKEN_FILE)
    return read_secret(job_dir / _TOKEN_FILE)


class Access:
    def __init__(self, settings: Settings) -> None:
        """Raises ShoalError if no peer would accept this process's certificate."""
        self.token, self._dir, self.tls_name = settings.token, settings.dir, settings.tls_name
        self.certificates: Certificates | None = None
        if any(files := (settings.tls_ca, settings.tls_cert, settings.tls_key)):
            if not all(files):
                raise ShoalError("TLS needs all of --tls-ca, --tls-cert and --tls-key.")
            self.certificates = Certificates("tls", *files)
            self.certificates.check_own(self.tls_name)

    def channel(self, address: str, most_bytes: int = rpc.CONTROL_BYTES) -> grpc.Channel:
        credentials = self.certificates.for_channel() if self.certificates else None
        return rpc.open_channel(address, most_bytes, credentials, self.tls_name)

    def bind(self, server: grpc.Server, address: str, flag: str = "--listen") -> int:
        """Return the port."""
        try:
            if self.certificates:
                return server.add_secure_port(address, self.certificates.for_server())
            return server.add_insecure_port(address)
        except RuntimeError:
            raise ShoalError(
                f"Cannot listen on {address!r}. Give {flag} an address of this machine and a free port."
            ) from None

    def proof(self, member: Member, job_dir: str) -> str:
        """`job_dir` is what the store says, for a process that was given no token and no folder."""
        token = self.token
        if not token and (folder := job_dir or self._dir):
            with suppress(ShoalError):
                token = read_secret(local_side(location(folder)) / _TOKEN_FILE)
        return proof_for(token, member)

    def explain(self, member: Member, error: grpc.RpcError) -> str:
        """Why a call failed, in words."""
        plain, ours = rpc.explain(error), self.certificates
        if error.code() != grpc.StatusCode.UNAVAILABLE:
            return plain
        if member.tls != bool(ours):
            who = "it has" if member.tls else "this process has"
            return f"only {who} a TLS certificate. Give --tls-* to every role, or to none"
        if not ours:
            return plain
        try:
            ours.check_own(self.tls_name)  # it may have expired since the start
        except ShoalError as refusal:
            return str(refusal).rstrip(".")
        return ours.explain(plain, member.address, self.tls_name) or plain
