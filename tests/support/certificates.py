"""A certificate authority for one test."""

import secrets
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PEM = serialization.Encoding.PEM


def write_key(path, key):
    path.write_bytes(
        key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return path


class Authority:
    def __init__(self, folder):
        self._folder = folder / f"ca-{secrets.token_hex(4)}"
        self._folder.mkdir()
        self._key, self._name = ec.generate_private_key(ec.SECP256R1()), _name(self._folder.name)
        self.path = self._sign(self._name, self._key, x509.BasicConstraints(True, None), 3600)

    def issue(self, name="shoal", seconds=3600, key=None):
        """The files of the CA, a certificate and its key."""
        key = key or ec.generate_private_key(ec.SECP256R1())
        names = [x509.DNSName(name), x509.IPAddress(ip_address("127.0.0.1"))]
        path = self._sign(_name(name), key, x509.SubjectAlternativeName(names), seconds)
        return {"ca": self.path, "cert": path, "key": write_key(path.with_suffix(".key"), key)}

    def variables(self, prefix, **how):
        return {f"SHOAL_{prefix}_{part.upper()}": path for part, path in self.issue(**how).items()}

    def _sign(self, name, key, extension, seconds):
        now, serial = datetime.now(UTC), x509.random_serial_number()
        dates = now - timedelta(days=1), now + timedelta(seconds=seconds)
        builder = x509.CertificateBuilder(self._name, name, key.public_key(), serial, *dates)
        signed = builder.add_extension(extension, False).sign(self._key, hashes.SHA256())
        (path := self._folder / f"{serial % 10**8}.pem").write_bytes(signed.public_bytes(PEM))
        return path


def _name(text):
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])
