"""Parameter-server training for PyTorch that survives the death of any process."""

import importlib
import os
import sys
from typing import TYPE_CHECKING

# gRPC's core logs each lost connection, which here is routine and reported in plain words.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
# Or it would start its threads again in each forked child, on connections that are the parent's.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

from shoal.errors import JobFailedError as JobFailedError
from shoal.errors import JobMismatchError as JobMismatchError
from shoal.errors import ShoalError as ShoalError
from shoal.moved import MovedModules

if TYPE_CHECKING:
    from shoal import optim as optim
    from shoal.data.dataset import Dataset as Dataset
    from shoal.data.formats.example import ExampleDecoder as ExampleDecoder
    from shoal.data.stream.stream import Stream as Stream
    from shoal.trainer.batches.id_decoder import IdDecoder as IdDecoder
    from shoal.trainer.batches.table_decoder import TableDecoder as TableDecoder
    from shoal.trainer.callbacks.early_stopping import EarlyStopping as EarlyStopping
    from shoal.trainer.callbacks.logger import Logger as Logger
    from shoal.trainer.callbacks.model_checkpoint import ModelCheckpoint as ModelCheckpoint
    from shoal.trainer.client.master_client import MasterClient as MasterClient
    from shoal.trainer.embedding.collection import EmbeddingCollection as EmbeddingCollection
    from shoal.trainer.embedding.hashing import hash_ids as hash_ids
    from shoal.trainer.embedding.modules import Embedding as Embedding
    from shoal.trainer.embedding.modules import EmbeddingBag as EmbeddingBag
    from shoal.trainer.hooks.callback import Callback as Callback
    from shoal.trainer.load.loading import load as load
    from shoal.trainer.model.averaging import ModelAverage as ModelAverage
    from shoal.trainer.result import Result as Result
    from shoal.trainer.serving.live import LiveModel as LiveModel
    from shoal.trainer.serving.plain import to_torch as to_torch
    from shoal.trainer.trainer import Trainer as Trainer

# Imported on first use, so that masters and shards never load torch.
_HOMES = {
    "Callback": "shoal.trainer.hooks.callback",
    "Dataset": "shoal.data.dataset",
    "EarlyStopping": "shoal.trainer.callbacks.early_stopping",
    "Embedding": "shoal.trainer.embedding.modules",
    "EmbeddingBag": "shoal.trainer.embedding.modules",
    "EmbeddingCollection": "shoal.trainer.embedding.collection",
    "ExampleDecoder": "shoal.data.formats.example",
    "IdDecoder": "shoal.trainer.batches.id_decoder",
    "LiveModel": "shoal.trainer.serving.live",
    "Logger": "shoal.trainer.callbacks.logger",
    "MasterClient": "shoal.trainer.client.master_client",
    "ModelAverage": "shoal.trainer.model.averaging",
    "ModelCheckpoint": "shoal.trainer.callbacks.model_checkpoint",
    "Result": "shoal.trainer.result",
    "Stream": "shoal.data.stream.stream",
    "TableDecoder": "shoal.trainer.batches.table_decoder",
    "Trainer": "shoal.trainer.trainer",
    "hash_ids": "shoal.trainer.embedding.hashing",
    "load": "shoal.trainer.load.loading",
    "to_torch": "shoal.trainer.serving.plain",
}

sys.meta_path.append(MovedModules())

if not TYPE_CHECKING:
    __all__ = sorted(["JobFailedError", "JobMismatchError", "ShoalError", "optim", *_HOMES])

    def __getattr__(name: str) -> object:
        if name == "optim":
            return importlib.import_module("shoal.optim")
        if name not in _HOMES:
            raise AttributeError(f"module 'shoal' has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return __all__
