"""What a Trainer was given, once it has been checked."""

from dataclasses import dataclass

import torch
from torch import nn

from shoal.trainer.model.metrics import Metrics
from shoal.trainer.model.objective import Objective


@dataclass(frozen=True, kw_only=True)
class Recipe:
    model: nn.Module
    objective: Objective
    metrics: Metrics
    device: torch.device
    gradient_clip_val: float  # 0 for none
    skip_nonfinite: bool
    compression: str  # empty for none
    seed: int
