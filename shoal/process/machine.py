"""Tells machines apart, which their names do not: those made from one image often share a name."""

import hashlib
import socket
from pathlib import Path

_CLOCK_FILES = (Path("/proc/sys/kernel/random/boot_id"), Path("/proc/self/timens_offsets"))
_PID_NAMESPACE = Path("/proc/self/ns/pid")


def machine_id() -> str:
    """The same for processes that share a monotonic clock, as one machine's containers do."""
    known = b"".join(path.read_bytes() for path in _CLOCK_FILES if path.exists())
    return hashlib.sha256(known or socket.gethostname().encode()).hexdigest()


def pid_space() -> str:
    """The same for processes that know each other by the same pids."""
    namespace = _PID_NAMESPACE.stat().st_ino if _PID_NAMESPACE.exists() else 0
    return f"{machine_id()[:16]}-{namespace}"
