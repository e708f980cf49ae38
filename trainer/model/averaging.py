"""A model average, as the user describes it and as a finished job leaves it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from shoal.checkpoint.manifest import read_manifest
from shoal.checkpoint.weights import Weights
from shoal.errors import ShoalError, real_number, whole_number
from shoal.files import Location
from shoal.proto import job_pb2
from shoal.tensors.blocks import is_frozen
from shoal.trainer.model.tensors import unwrapped


class ModelAverage:
    """An average of the weights over recent steps, which the shards keep. Tables are not averaged.

    Args:
        average_window: The share of all steps so far that Paddle's window aims for.
        max_average_window: The most steps that it aims for.
        decay: Instead of those, an exponential average: the old value's weight at each step.
    """

    def __init__(
        self,
        average_window: float | None = None,
        max_average_window: int | None = None,
        *,
        decay: float | None = None,
    ) -> None:
        windowed = average_window is not None or max_average_window is not None
        if windowed == (decay is not None) or (windowed and average_window is None):
            raise ShoalError(
                "ModelAverage needs either average_window, as in ModelAverage(0.5, 2500), or "
                "decay, as in ModelAverage(decay=0.999)."
            )
        if windowed:
            most = 2**62 if max_average_window is None else max_average_window
            self._described = job_pb2.Averaging(
                average_window=real_number("average_window", average_window, 0, 1),
                max_average_window=whole_number("max_average_window", most, 1, 2**62),
            )
        else:
            self._described = job_pb2.Averaging(decay=real_number("decay", decay, 0, 1))


def describe_averaging(averaging: object) -> job_pb2.Averaging | None:
    if averaging is None:
        return None
    if not isinstance(averaging, ModelAverage):
        raise ShoalError(f"averaging must be a shoal.ModelAverage, not {averaging!r}.")
    return averaging._described


@contextmanager
def final_average(model: nn.Module, checkpoint: Location | None) -> Iterator[None]:
    """Lend the model the checkpoint's average, unless it has been given other weights since."""
    lent: list[tuple[nn.Parameter, torch.Tensor]] = []
    try:
        if checkpoint:
            every = dict(unwrapped(model).named_parameters())
            saved = Weights(checkpoint, read_manifest(checkpoint), averaged=True)
            named = {
                n: p
                for n, p in every.items()
                if n in saved.tensors and not is_frozen(saved.tensors[n])
            }
            if every.keys() <= saved.tensors.keys() | saved.tables.keys() and all(
                torch.equal(p.cpu(), torch.from_numpy(saved.last(name)))
                for name, p in named.items()
            ):
                # In place, since on a GPU an RNN's weights must stay in one piece of memory.
                lent = [(p, p.data.to("cpu", copy=True)) for p in named.values()]
                for name, parameter in named.items():
                    parameter.data.copy_(torch.from_numpy(saved.read(name)))
        yield
    finally:
        for parameter, own in lent:
            parameter.data.copy_(own)
