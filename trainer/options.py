"""What a Trainer and its `fit` were given, once it has been checked."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shoal.data.stream.stream import Stream
from shoal.errors import ShoalError, real_number, whole_number
from shoal.files import Location
from shoal.lane.headers import Merge
from shoal.process.settings import resolved
from shoal.proto import job_pb2, master_pb2
from shoal.trainer.batches.feed import Decoded
from shoal.trainer.model.local_replica import LocalReplica
from shoal.trainer.model.metrics import Metrics
from shoal.trainer.model.objective import Objective
from shoal.trainer.model.replica import Replica
from shoal.trainer.optim.optimizers import Optimizers

_MOST_STEPS = 2**62
_MOST_LOCAL_STEPS = 100_000
MOST_WEIGHT = 1e30


@dataclass(frozen=True, kw_only=True)
class Options:
    model: nn.Module
    device: torch.device
    objective: Objective
    metrics: Metrics
    batches_per_step: int  # 0 in async mode
    local_steps: int  # 0 for none
    max_staleness: int | None
    scale_by_staleness: bool
    gradient_clip_val: float  # 0 for none
    clips_steps: bool  # the shards clip the mean of a step's gradients, and not the trainer each
    batch_weight: Callable[[Any], float | torch.Tensor] | None
    buffer_merge: Mapping[str, Merge]
    averaging: job_pb2.Averaging | None
    compression: str  # empty for none
    skip_nonfinite: bool
    dir: Location | None
    seed: int

    def replica(self, optimizers: Optimizers) -> Replica:
        kind = LocalReplica if self.local_steps else Replica
        return kind(self.model, optimizers, self.buffer_merge, self.batches_per_step)

    def weight_of(self, batch: Decoded) -> float:
        if not (self.batch_weight and batch.records):
            return batch.records
        weight = self.batch_weight(batch.value)
        number = weight.item() if torch.is_tensor(weight) and weight.numel() == 1 else weight
        return real_number("What batch_weight returns", number, 0, MOST_WEIGHT)


def check_limits(
    data: object,
    max_epochs: int | None,
    max_steps: int | None,
    ckpt_path: str | os.PathLike[str] | None,
) -> master_pb2.Limits:
    limits = master_pb2.Limits()
    if isinstance(data, Stream):
        limits = master_pb2.Limits(poll_interval=data.poll_interval, idle_timeout=data.idle_timeout)
    elif max_epochs is None and max_steps is None:
        raise ShoalError("The job has no end. Pass max_epochs or max_steps.")
    if max_epochs is not None:
        limits.max_epochs = whole_number("max_epochs", max_epochs, 0)
    if max_steps is not None:
        limits.max_steps = whole_number("max_steps", max_steps, 0, _MOST_STEPS)
    if ckpt_path is not None:
        limits.origin = str(resolved(ckpt_path))
    return limits


def check_local_steps(local_steps: int | None, sync: bool) -> int:
    if local_steps is not None and not sync:
        raise ShoalError("local_steps is for mode='sync'. Set that, or leave it out.")
    return (
        0 if local_steps is None else whole_number("local_steps", local_steps, 1, _MOST_LOCAL_STEPS)
    )


def check_mode(
    mode: str, batches_per_step: int | None, max_staleness: int | None
) -> tuple[int, int | None]:
    if mode == "sync":
        if batches_per_step is None:
            raise ShoalError(
                "mode='sync' needs batches_per_step: the batches in one step, whatever the number "
                "of trainers. Set it to the most trainers that you will use."
            )
        if max_staleness is not None:
            raise ShoalError(
                "max_staleness is for mode='async'; sync is never stale. Leave it out."
            )
        return whole_number("batches_per_step", batches_per_step, 1), None
    if mode != "async":
        raise ShoalError(f"mode must be 'async' or 'sync', not {mode!r}.")
    if batches_per_step is not None:
        raise ShoalError("batches_per_step is for mode='sync'. Set that, or leave it out.")
    return 0, None if max_staleness is None else whole_number("max_staleness", max_staleness, 0)
