"""The weights that no optimizer has. They stay in the trainer, which makes sure they are the job's."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

from numpy.typing import NDArray

from shoal.checkpoint import frozen
from shoal.checkpoint.weights import Weights
from shoal.files import Location
from shoal.proto.job_pb2 import Part, Tensor
from shoal.trainer.arrays import as_array, assign, from_array
from shoal.trainer.model.tensors import Place


class FrozenWeights:
    def __init__(self, places: Sequence[Place]) -> None:
        self._places = places
        self._runs = [frozen.run_of(p.described, partial(_flat, p)) for p in places]

    @cached_property
    def _held(self) -> Part:
        """The file that the model's values would make."""
        return frozen.describe(self._runs)

    def store(self, job_dir: Location) -> Part | None:
        if not self._places:
            return None
        frozen.store(job_dir, self._runs, self._held)
        return self._held

    def take(self, part: Part, job_dir: Location) -> bool:
        """Give the model the values of the job's file. False if it had them."""
        if part == self._held:
            return False
        self._assign(frozen.open_frozen(job_dir, part).tensor)
        self._held = part
        return True

    def load(self, weights: Weights) -> None:
        if self._places and weights.manifest.frozen != self._held:
            self._assign(lambda tensor: weights.last(tensor.name))

    def _assign(self, read: Callable[[Tensor], NDArray[Any]]) -> None:
        for place in self._places:
            assign(place.get(), from_array(read(place.described), place.described.dtype))


def _flat(place: Place) -> NDArray[Any]:
    return as_array(place.get()).reshape(-1)
