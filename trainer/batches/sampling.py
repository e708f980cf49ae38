"""Draws each epoch of a DataLoader's sampler from the job's seed, alike in every trainer."""

import copy
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from shoal.data.permutation import derive
from shoal.errors import ShoalError
from shoal.trainer.batches.seeds import generators_restored, seed_all

_SAMPLER_SEEDS = 4  # the plan and the hooks take 0 to 3


class Draws:
    def __init__(self, sampler: Any, dataset: object, seed: int) -> None:
        self._sampler, self._dataset, self._seed = sampler, dataset, seed
        self.name = type(sampler).__name__
        if any(isinstance(s, DistributedSampler) and s.num_replicas > 1 for s in _nested(sampler)):
            raise ShoalError(
                "A DistributedSampler would leave out the other replicas' records, since the job "
                "shares out the batches itself. Use shuffle=True."
            )
        try:
            self.length = len(sampler)
        except TypeError:
            raise ShoalError(
                f"The sampler, a {self.name}, has no length, so an epoch cannot be cut into tasks. "
                "Give it a __len__."
            ) from None
        self._drawn: tuple[int, list[Any]] | None = None

    def of(self, epoch: int) -> list[Any]:
        if not self._drawn or self._drawn[0] != epoch:
            self._drawn = epoch, self._draw(self._copy(epoch), epoch)
        return self._drawn[1]

    def check_repeatable(self) -> None:
        first = self.of(0)
        if self._draw(used := self._copy(0), 0) != first:
            raise ShoalError(
                f"The sampler, a {self.name}, draws differently from the same seed, so trainers "
                "would disagree. Have it use the global generator of torch, numpy or random."
            )
        repeats = self._draw(self._copy(1), 1) == first
        if repeats and self._draw(used, 0) != first:
            raise ShoalError(
                f"The sampler, a {self.name}, goes on from its last epoch, which a trainer that "
                "joins later has not drawn. Have it take the epoch from a method set_epoch(epoch)."
            )

    def _copy(self, epoch: int) -> Any:
        """With new generators in place of its own."""
        seed, kept = derive(self._seed, _SAMPLER_SEEDS, epoch), {id(self._dataset): self._dataset}
        for sampler in _nested(self._sampler):
            for value in getattr(sampler, "__dict__", {}).values():
                if generator := _seeded_like(value, derive(seed, len(kept))):
                    kept[id(value)] = generator
        fresh = copy.deepcopy(self._sampler, kept)
        for sampler in _nested(fresh):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        return fresh

    def _draw(self, sampler: Any, epoch: int) -> list[Any]:
        with generators_restored(torch.device("cpu")):
            seed_all(derive(self._seed, _SAMPLER_SEEDS, epoch), cuda=False)
            drawn = [_plain(key) for key in sampler]
        if len(drawn) != self.length:
            raise ShoalError(
                f"The sampler, a {self.name}, has the length {self.length}, but drew {len(drawn)} "
                f"for epoch {epoch}. Have it draw as many as its __len__ says, in every epoch."
            )
        return drawn


def _nested(sampler: Any) -> Iterator[Any]:
    while sampler is not None:
        yield sampler
        sampler = getattr(sampler, "sampler", None)


def _seeded_like(value: object, seed: int) -> object:
    match value:
        case torch.Generator():
            return torch.Generator(value.device).manual_seed(seed)
        case np.random.Generator():
            return np.random.default_rng(seed)
        case np.random.RandomState():
            return np.random.RandomState(seed >> 32)
        case random.Random():
            return random.Random(seed)
    return None


def _plain(key: Any) -> Any:
    """A list is copied, since a batch sampler may yield the same one again and again."""
    if isinstance(key, torch.Tensor | np.ndarray | np.generic):
        return key.tolist()
    return [_plain(each) for each in key] if isinstance(key, list) else key
