"""Certificates: reading them, and saying what is wrong with one."""

import base64
import re
import socket
import ssl
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import grpc

from shoal.cluster.net import addresses
from shoal.errors import ShoalError

_PROBE_SECONDS = 1.0
# What gRPC says of a peer that was reached. It does not pass on why a handshake failed.
_REACHED = re.compile("TSI_|handshake|verification|Socket closed|reset|Broken pipe", re.I)
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")
# Python's OpenSSL takes these and gRPC's BoringSSL does not. Each mark begins such a key in DER.
_UNUSABLE_KEYS = {
    "302a300506032b6570": "Ed25519",
    "3043300506032b6571": "Ed448",
    "06072a8648ce3d020106052b81040023": "P-521",
}


@dataclass(frozen=True)
class Certificates:
    """A server reads the files for each connection, and a client for each new peer."""

    prefix: str  # of their flags
    ca: Path | None
    cert: Path | None
    key: Path | None

    def for_channel(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(_read(self.ca), _read(self.key), _read(self.cert))

    def for_server(self) -> grpc.ServerCredentials:
        def configuration() -> grpc.ServerCertificateConfiguration:
            pair = _read(self.key) or b"", _read(self.cert) or b""
            return grpc.ssl_server_certificate_configuration([pair], _read(self.ca))

        return grpc.dynamic_ssl_server_credentials(configuration(), configuration, True)

    def check_client(self) -> None:
        """Its CA may be another than the server's, so only its files and dates can be checked."""
        if bool(self.cert) != bool(self.key):
            raise ShoalError(f"Give both --{self.prefix}-cert and --{self.prefix}-key, or neither.")
        client = self._context(ssl.PROTOCOL_TLS_CLIENT)
        if self.cert:
            client.check_hostname, client.verify_mode = False, ssl.CERT_NONE
            server = self._context(ssl.PROTOCOL_TLS_SERVER)
            server.load_verify_locations(self.cert)
            server.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
            self._rehearse(client, server, None, "current, and for clients")

    def check_own(self, name: str) -> None:
        ends = self._context(ssl.PROTOCOL_TLS_CLIENT), self._context(ssl.PROTOCOL_TLS_SERVER)
        wanted = (
            f"current, signed by the CA in {str(self.ca)!r}, and for both servers and clients of "
            f"the DNS name {name!r} (--tls-name)"
        )
        self._rehearse(*ends, name, wanted)

    def explain(self, details: str, address: str, name: str = "") -> str:
        """Shake hands again to see why gRPC could not. "" if it is not about a certificate."""
        if not _REACHED.search(details):
            return ""
        host, port = addresses.split(address)
        try:
            context = self._context(ssl.PROTOCOL_TLS_CLIENT)
            context.set_alpn_protocols(["h2"])
            with (
                socket.create_connection((host, port), _PROBE_SECONDS) as plain,
                context.wrap_socket(plain, server_hostname=name or host) as secured,
            ):
                secured.recv(1)  # in TLS 1.3, a server's verdict comes after the handshake
        except ssl.SSLCertVerificationError as error:
            why = error.verify_message.rstrip(".")
            return f"its certificate is refused ({why}). Renew it, or check --{self.prefix}-ca"
        except ssl.SSLError as error:
            if "ALERT" in (reason := error.reason or ""):
                return (
                    f"it refuses this process's certificate ({reason}). Check --{self.prefix}-cert"
                )
            return "it does not speak TLS" * (reason in _NOT_TLS)
        except (OSError, ShoalError):
            pass
        return ""

    def _rehearse(
        self, client: ssl.SSLContext, server: ssl.SSLContext, name: str | None, wanted: str
    ) -> None:
        """Shake hands with ourselves, as a peer would."""
        own = re.search(rb"BEGIN CERTIFICATE-+([^-]+)", _read(self.cert) or b"")
        for mark, kind in _UNUSABLE_KEYS.items():
            if own and bytes.fromhex(mark) in base64.b64decode(own[1]):
                raise ShoalError(
                    f"The certificate {str(self.cert)!r} has a key of the kind {kind}, which gRPC "
                    "cannot use. Make one with P-256, P-384 or RSA."
                )
        to_client, to_server = ssl.MemoryBIO(), ssl.MemoryBIO()
        ends = (
            client.wrap_bio(to_client, to_server, False, name),
            server.wrap_bio(to_server, to_client, True),
        )
        try:
            for end in ends * 3:
                with suppress(ssl.SSLWantReadError):
                    end.do_handshake()
        except ssl.SSLError as error:
            why = getattr(error, "verify_message", None) or error.reason
            raise ShoalError(
                f"The certificate {str(self.cert)!r} cannot be used: {why.rstrip('.')}. It must be "
                f"{wanted}."
            ) from None

    def _context(self, protocol: int) -> ssl.SSLContext:
        context = ssl.SSLContext(protocol)
        context.verify_mode = ssl.CERT_REQUIRED
        files = repr(str(self.ca))
        try:
            if self.ca:
                context.load_verify_locations(self.ca)
            else:
                context.load_default_certs()
            files = f"{str(self.cert)!r} with the key {str(self.key)!r}"
            if self.cert:
                context.load_cert_chain(self.cert, self.key, password="")
        except OSError as error:
            why = error.strerror if not isinstance(error, ssl.SSLError) else "it is not PEM"
            if getattr(error, "reason", "") in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH"):
                why = "the key is another certificate's"
            raise ShoalError(
                f"Cannot use the certificate {files}: {why}. The --{self.prefix}-* files must be "
                "PEM, and the key must have no password."
            ) from None
        return context


def _read(path: Path | None) -> bytes | None:
    try:
        return path.read_bytes() if path else None
    except OSError as error:
        raise ShoalError(f"Cannot read {str(path)!r}: {error.strerror}. Put it back.") from None
