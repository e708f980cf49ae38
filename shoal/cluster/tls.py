"""Certificates: reading them, and saying what is wrong with one."""

import re
import ssl
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import grpc

from shoal.errors import ShoalError

# What gRPC's messages have in them, and what that means.
_CAUSES = {
    "certificate has expired": "its certificate has expired",
    "not yet valid": "its certificate is not valid yet, by this machine's clock",
    "CERTIFICATE_VERIFY_FAILED": "its certificate is not signed by the CA of --{0}-ca",
    "Hostname Verification|Peer name .* is not in": "its certificate is for another name",
    "CERTIFICATE_EXPIRED": "it says that the certificate of --{0}-cert has expired",
    "UNKNOWN_CA|BAD_CERTIFICATE|CERTIFICATE_(REQUIRED|UNKNOWN)|DECRYPT_ERROR": (
        "it does not accept the certificate of --{0}-cert"
    ),
    "WRONG_VERSION_NUMBER": "it does not speak TLS, so it has no certificate",
}


@dataclass(frozen=True)
class Certificates:
    """The files are read for each new connection, so they may be renewed in place."""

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

    def check_files(self) -> None:
        if bool(self.cert) != bool(self.key):
            raise ShoalError(f"Give both --{self.prefix}-cert and --{self.prefix}-key, or neither.")
        self._context(ssl.PROTOCOL_TLS_CLIENT)

    def check_own(self, name: str) -> None:
        """Shake hands with ourselves, as a peer would."""
        to_client, to_server = ssl.MemoryBIO(), ssl.MemoryBIO()
        ends = (
            self._context(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(to_client, to_server, False, name),
            self._context(ssl.PROTOCOL_TLS_SERVER).wrap_bio(to_server, to_client, True),
        )
        try:
            for end in ends * 3:
                with suppress(ssl.SSLWantReadError):
                    end.do_handshake()
        except ssl.SSLError as error:
            why = getattr(error, "verify_message", None) or error.reason
            raise ShoalError(
                f"The certificate {str(self.cert)!r} cannot be used: {why.rstrip('.')}. It must be "
                f"current, signed by the CA in {str(self.ca)!r}, and for both servers and clients "
                f"of the DNS name {name!r} (--tls-name)."
            ) from None

    def explain(self, details: str) -> str:
        """Why a connection failed, or "" if it is not known to be about a certificate."""
        causes = (cause for sign, cause in _CAUSES.items() if re.search(sign, details))
        return next(causes, "").format(self.prefix)

    def _context(self, protocol: int) -> ssl.SSLContext:
        context = ssl.SSLContext(protocol)
        context.verify_mode = ssl.CERT_REQUIRED
        files = repr(str(self.ca))
        try:
            if self.ca:
                context.load_verify_locations(self.ca)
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
