"""How much memory this process has, and how much it may have."""

import mmap
import os
from contextlib import suppress
from pathlib import Path

_SHARE = 0.85  # the rest is for what is in flight, and for the kernel's own books
_LIMITS = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # by cgroup controller


def resident() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE


def default_limit(root: Path = Path("/")) -> int:
    """Most of what the machine has, or its tightest cgroup allows."""
    limits = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents) if controller in _LIMITS else ():
                file = root / "sys/fs/cgroup" / controller / folder / _LIMITS[controller]
                with suppress(OSError, ValueError):  # it is not there, or says "max"
                    limits.append(int(file.read_text()))
    return int(_SHARE * min(limits))
