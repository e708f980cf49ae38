"""A batch that counts for nothing, for a model whose tensors get their shapes when it first runs."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from shoal.data.plan import BatchId
from shoal.trainer.arrays import assign
from shoal.trainer.batches.feed import Feed
from shoal.trainer.batches.seeds import generators_restored
from shoal.trainer.batches.sources import Source
from shoal.trainer.hooks.state import State
from shoal.trainer.model.tensors import comes_from
from shoal.trainer.options import Options


def needs_rehearsal(model: nn.Module) -> bool:
    """Lazy modules do, and the observers of quantization that have a range for each channel."""
    observers = (module for module in model.modules() if comes_from(module, "torch.ao."))
    return any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))) or any(
        not buffer.numel() for module in observers for buffer in module.buffers(recurse=False)
    )


class Rehearsal:
    """It takes the calls of a BatchLoop."""

    def __init__(self, options: Options, source: Source, state: State) -> None:
        self._options, self._source, self._state = options, source, state

    def batches(self) -> Iterator[Any]:
        model, device = self._options.model, self._options.device
        before = {n: b.clone() for n, b in model.named_buffers() if not nn.parameter.is_lazy(b)}
        lazy_norms: list[Any] = [
            m
            for m in model.modules()
            if any(map(nn.parameter.is_lazy, m.buffers(recurse=False)))
            and hasattr(m, "reset_running_stats")
        ]
        with TemporaryDirectory() as scratch, generators_restored(device), self._state.collecting():
            with closing(
                Feed.outside_job(self._source, self._options.seed, device, Path(scratch))
            ) as feed:
                batch = feed.get(BatchId(0, 0, 0)).value
            yield batch
        model.zero_grad()
        for name, buffer in model.named_buffers():
            # An observer that has grown has seen only weights, as it will in the first real batch.
            if name in before and before[name].shape == buffer.shape:
                assign(buffer, before[name].cpu())
        for norm in lazy_norms:
            norm.reset_running_stats()

    def step_batch(self, loss: torch.Tensor | None = None) -> None:
        pass

    def skip_batch(self, reason: str) -> None:
        pass

    def fail_batch(self, error: BaseException) -> None:
        raise error
