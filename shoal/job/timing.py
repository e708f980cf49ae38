"""What a timing says about where a step's time goes. Pure."""

from shoal.proto.job_pb2 import Timing

# Waiting is never the cause: a trainer waits for one that is slow in one of these.
CAUSES = ("data", "compute", "network", "shard")
PHASES = (*CAUSES, "waiting")
REMEDIES = {
    "data": "Reading and decoding the data. Make decode faster, or add trainers.",
    "compute": "The model's forward and backward passes. Add trainers, or give them more threads.",
    "network": (
        "The network between trainers and shards or, within one host, the wait for a free core. "
        "Try larger batches, compression, or shards on more hosts."
    ),
    "shard": "The shards' updates. Add shards, on cores of their own, or try larger batches.",
}


def per_batch(timing: Timing) -> dict[str, float]:
    return {phase: getattr(timing, phase) / timing.batches for phase in PHASES if timing.batches}


def bottleneck(timing: Timing) -> str | None:
    return max(CAUSES, key=lambda cause: getattr(timing, cause)) if timing.batches else None


def staleness(timing: Timing) -> float | None:
    return timing.staleness / timing.batches if timing.batches else None
