"""What `srun` tells a task of its place in a job."""

import os
from dataclasses import replace

from shoal.job.folder import RUNS, new_folder
from shoal.process.settings import ANYWHERE, Settings, resolved

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # from here on are a batch script's, and salloc's shell's


def with_slurm(settings: Settings) -> Settings:
    """Each task of a step is a node. They find the head through the job's folder.

    A step of one task has a head too, so that the commands work from a login node.
    """
    if settings.nodes or settings.ray or not _in_step():
        return settings
    step = f"slurm-{os.environ['SLURM_JOB_ID']}.{os.environ['SLURM_STEP_ID']}"
    nodes = int(os.environ["SLURM_STEP_NUM_TASKS"])
    return replace(
        settings,
        nodes=nodes,
        node_rank=int(os.environ["SLURM_PROCID"]),
        head=settings.head or ANYWHERE,
        dir=settings.dir or (resolved(f"{RUNS}/{step}") if nodes > 1 else new_folder()),
    )


def tasks_before() -> int:
    """On this machine, whose GPUs they may all see."""
    return int(os.environ["SLURM_LOCALID"]) if _in_step() else 0


def _in_step() -> bool:
    step = os.environ.get("SLURM_STEP_ID", "")
    return step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP
