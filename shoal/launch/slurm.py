"""What `srun` tells a task of its place in a job."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace

from shoal.process.settings import ANYWHERE, Settings, resolved

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # from here on are a batch script's, and salloc's shell's


def with_slurm(settings: Settings, script: Sequence[str]) -> Settings:
    """Each task of a step is a node. They find the head through the job's folder.

    A step of one task has a head too, so that the commands work from a login node.
    """
    if settings.nodes or settings.ray or not _in_step():
        return settings
    # The same after a requeue, and another for each of an allocation's trainings.
    digest = hashlib.sha256(os.fsencode("\0".join(script))).hexdigest()[:4]
    return replace(
        settings,
        nodes=int(os.environ["SLURM_STEP_NUM_TASKS"]),
        node_rank=int(os.environ["SLURM_PROCID"]),
        head=settings.head or ANYWHERE,
        dir=settings.dir or resolved(f"shoal-runs/slurm-{os.environ['SLURM_JOB_ID']}-{digest}"),
    )


def tasks_before() -> int:
    """On this machine, whose GPUs they may all see."""
    return int(os.environ["SLURM_LOCALID"]) if _in_step() else 0


def _in_step() -> bool:
    step = os.environ.get("SLURM_STEP_ID", "")
    return step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP
