"""The modules whose tables live on the shards, and their ids."""

import importlib


def __getattr__(name: str) -> object:
    """Models that the first release pickled look for their classes here."""
    if name not in ("Embedding", "EmbeddingBag"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.modules"), name)
