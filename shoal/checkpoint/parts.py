"""A checkpoint's tensors. They are keyed by name and offset, so any number of shards can read them."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.checkpoint.formats.tensor_file import Chunked, Stored, TensorFile, write_tensors
from shoal.checkpoint.manifest import DamagedError, Locator, homes_of, present
from shoal.files import Location, fetch, replacing
from shoal.proto import job_pb2
from shoal.tensors.blocks import numpy_dtype

WEIGHT, STEP = "weight", "step"  # the other fields are named by torch's optimizers


class Run(NamedTuple):
    """Values of one field, from element `start` of a flattened tensor on, or a table's bucket."""

    name: str
    field: str
    start: int
    values: NDArray[Any] | Chunked


def write_part(folder: Location, number: int, runs: Iterable[Run]) -> job_pb2.Part:
    return write_runs(folder / f"part-{number}.safetensors", runs)


def write_runs(path: Location, runs: Iterable[Run]) -> job_pb2.Part:
    with replacing(path) as file:
        crc = write_tensors(file, entries_of(runs))
        return job_pb2.Part(file=path.name, size=file.tell(), crc32=crc)


def entries_of(runs: Iterable[Run]) -> dict[str, Chunked]:
    return {f"{run.field}:{run.start}:{run.name}": Chunked.of(run.values) for run in runs}


def open_runs(locator: Locator, part: job_pb2.Part) -> dict[tuple[str, str, int], Stored]:
    """By name, field and start. Raises DamagedError unless the file is as it was written."""
    with present(path := locator.path(part.file), locator.folder):
        size, crc = (file := TensorFile(fetch(path))).checksum()
        if size != part.size:
            raise DamagedError(path, f"it has {size} bytes instead of {part.size}")
        if crc != part.crc32:
            raise DamagedError(path, "its checksum is wrong")
        keyed = ((key.split(":", 2), stored) for key, stored in file.tensors().items())
    return {(name, field, int(start)): stored for (field, start, name), stored in keyed}


class Parts:
    """Reads a checkpoint's dense tensors. Raises DamagedError."""

    def __init__(self, folder: Location, manifest: job_pb2.Manifest) -> None:
        self.locator = Locator(folder, homes_of(manifest))
        self._runs: dict[tuple[str, str], dict[int, Stored]] = defaultdict(dict)
        for part in manifest.parts:
            for (name, field, start), stored in open_runs(self.locator, part).items():
                self._runs[name, field][start] = stored

    def runs(self, name: str, field: str) -> dict[int, Stored]:
        """By start."""
        return self._runs.get((name, field), {})

    def read(self, name: str, field: str, start: int, out: NDArray[Any]) -> None:
        """Fill `out` from element `start` on. State that was not stored is zero, and is left."""
        for first, stored in self.runs(name, field).items():
            low, high = max(first, start), min(first + stored.shape[0], start + out.size)
            if low < high:
                stored.read(low - first, out[low - start : high - start])

    def tensor(
        self, tensor: job_pb2.Tensor, field: str = WEIGHT, dtype: str | None = None
    ) -> NDArray[Any]:
        values = np.zeros(tuple(tensor.shape), numpy_dtype(dtype or tensor.dtype))
        self.read(tensor.name, field, 0, values.reshape(-1))
        return values

    def fields(self, name: str, prefix: str) -> dict[str, NDArray[Any]]:
        """Those of a tensor that one shard has held whole."""
        found = {}
        for (owner, field), runs in self._runs.items():
            if owner == name and field.startswith(prefix):
                found[field] = np.empty(runs[0].shape, runs[0].dtype)
                runs[0].read(0, found[field])
        return found

    def steps(self, name: str) -> int:
        """How many updates a tensor has had."""
        return self.number(name, STEP)

    def number(self, name: str, field: str) -> int:
        """One that each shard has stored for its share."""
        runs = self.runs(name, field).values()
        return max((int(stored[0:1][0]) for stored in runs), default=0)
