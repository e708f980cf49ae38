"""Whether an address is local, and under which one others reach this process."""

import socket
from contextlib import suppress
from ipaddress import ip_address

from shoal.process.settings import HTTPS, Settings

# Reserved for documentation, so they take the default route. Nothing is sent there.
_ELSEWHERE = ("192.0.2.1", "2001:db8::1")


def split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_wildcard(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_unspecified
    return False


def is_loopback(host: str) -> bool:
    found = _resolve(host)
    return bool(found) and all(ip_address(address).is_loopback for address in found)


def listener(host: str, port: int) -> socket.socket:
    """As gRPC's, one on a wildcard takes both IPv4 and IPv6."""
    if is_wildcard(host) and socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    return socket.create_server(address, family=family)


def advertised_host(settings: Settings) -> str:
    return reachable(split(settings.advertise or settings.listening)[0], settings)


def reachable(host: str, settings: Settings) -> str:
    """For a wildcard, this host's address toward the store: all roles have a route there."""
    if not is_wildcard(host):
        return host
    endpoints = filter(None, (settings.etcd or settings.head or "").split(","))
    targets = [split(endpoint.removeprefix(HTTPS))[0] for endpoint in endpoints]
    for target in (*targets, *(_ELSEWHERE[::-1] if ":" in host else _ELSEWHERE)):
        for address in _resolve(target):
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect((address, 9))
                ours = ip_address(probe.getsockname()[0])
                if not ours.is_loopback and not (ours.version == 6 and ours.is_link_local):
                    return str(ours)
    return socket.gethostname()


def _resolve(host: str) -> list[str]:
    with suppress(OSError, UnicodeError):
        return [str(info[4][0]) for info in socket.getaddrinfo(host, None, type=socket.SOCK_DGRAM)]
    return []
