"""Parameter-server training for PyTorch that survives the death of any process."""

import importlib
import os
from typing import TYPE_CHECKING

# gRPC's core logs each lost connection, which here is routine and reported in plain words.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

from shoal.errors import JobFailedError, JobMismatchError, ShoalError

if TYPE_CHECKING:
    from shoal.data.dataset import Dataset
    from shoal.trainer.result import Result
    from shoal.trainer.trainer import Trainer

__all__ = ["Dataset", "JobFailedError", "JobMismatchError", "Result", "ShoalError", "Trainer"]

# Imported on first use, so that masters and shards never load torch.
_HOMES = {
    "Dataset": "shoal.data.dataset",
    "Result": "shoal.trainer.result",
    "Trainer": "shoal.trainer.trainer",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'shoal' has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return __all__
