"""Lets a pickle from an earlier release find the classes and functions that it names."""

import importlib
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "shoal.data.example": "shoal.data.formats.example",
    "shoal.trainer.averaging": "shoal.trainer.model.averaging",
    "shoal.trainer.callbacks.base": "shoal.trainer.hooks.callback",
    "shoal.trainer.hashing": "shoal.trainer.embedding.hashing",
    "shoal.trainer.loading": "shoal.trainer.load.loading",
    "shoal.trainer.master_client": "shoal.trainer.client.master_client",
    "shoal.trainer.table": "shoal.trainer.embedding.table",
    "shoal.trainer.table_decoder": "shoal.trainer.batches.table_decoder",
}


class MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        home = importlib.import_module(MOVED[module.__name__])
        vars(module)["__getattr__"] = home.__getattribute__
