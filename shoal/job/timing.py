"""What a timing says about where a step's time goes. Pure."""

from shoal.proto.job_pb2 import Timing

# Waiting is never the cause: a trainer waits for one that is slow in one of these.
CAUSES = ("data", "compute", "network", "shard")
PHASES = (*CAUSES, "waiting")


def per_batch(timing: Timing) -> dict[str, float]:
    return {phase: getattr(timing, phase) / timing.batches for phase in PHASES if timing.batches}


def bottleneck(timing: Timing) -> str | None:
    return max(CAUSES, key=lambda cause: getattr(timing, cause)) if timing.batches else None


def staleness(timing: Timing) -> float | None:
    return timing.staleness / timing.batches if timing.batches else None
