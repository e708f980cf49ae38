"""How much memory this process has, and how much it may have."""

import mmap
import os
from pathlib import Path

from shoal.process import cgroups

_SHARE = 0.85  # the rest is for what is in flight, and for the kernel's own books


def resident() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE


def default_limit(root: Path = Path("/")) -> int:
    """Most of what the machine has, or its tightest cgroup allows."""
    texts = [
        *cgroups.read(root, "", "memory.max"),
        *cgroups.read(root, "memory", "memory.limit_in_bytes"),
    ]
    limits = [int(text) for text in texts if text.isdecimal()]  # not "max"
    return int(_SHARE * min([os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE, *limits]))
