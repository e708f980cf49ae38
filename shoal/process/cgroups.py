"""The limits that a container, or Slurm, sets on this process."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def read(root: Path, controller: str, file: str) -> Iterator[str]:
    """A file of this process's cgroup and of each one above. Version 2 has the controller ""."""
    with suppress(OSError):  # the system has no cgroups
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents) if controller in controllers.split(",") else ():
                with suppress(OSError):
                    yield (root / "sys/fs/cgroup" / controllers / folder / file).read_text().strip()


def cores(root: Path = Path("/")) -> int:
    """How many this process can keep busy."""
    own = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    quotas = [text.split() for text in read(root, "", "cpu.max")]
    first_version = (read(root, "cpu", f"cpu.cfs_{name}_us") for name in ("quota", "period"))
    quotas += map(list, zip(*first_version, strict=False))
    # Slurm binds a task to its CPUs only where it is set up to.
    given = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE", "")
    quotas.append([given, "1"])
    return min([own, *(math.ceil(int(q) / int(period)) for q, period in quotas if q.isdecimal())])
