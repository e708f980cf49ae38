"""A checkpoint's tensors. They are keyed by name and offset, so any number of shards can read them."""

import zlib
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.checkpoint.manifest import DamagedError, present
from shoal.checkpoint.tensor_file import Chunked, Stored, read_header, write_tensors
from shoal.files import sync
from shoal.proto import job_pb2
from shoal.tensors.blocks import numpy_dtype

WEIGHT, STEP = "weight", "step"  # the other fields are named by torch's optimizers


class Run(NamedTuple):
    """Values of one field, from element `start` of a flattened tensor on, or a table's bucket."""

    name: str
    field: str
    start: int
    values: NDArray[Any] | Chunked


def write_part(folder: Path, number: int, runs: Iterable[Run]) -> job_pb2.Part:
    with part_path(folder, number).open("wb") as file:
        part = write_runs(file, runs)
    sync(folder / part.file)
    return part


def write_runs(file: BinaryIO, runs: Iterable[Run]) -> job_pb2.Part:
    """The file is neither synced nor closed."""
    crc = write_tensors(file, entries_of(runs))
    file.flush()
    return job_pb2.Part(file=Path(file.name).name, size=file.tell(), crc32=crc)


def entries_of(runs: Iterable[Run]) -> dict[str, Chunked]:
    return {f"{run.field}:{run.start}:{run.name}": Chunked.of(run.values) for run in runs}


def part_path(folder: Path, number: int) -> Path:
    return folder / f"part-{number}.safetensors"


class Parts:
    """Reads a checkpoint's tensors. Raises DamagedError unless every file is as it was written."""

    def __init__(self, folder: Path, manifest: job_pb2.Manifest) -> None:
        self._runs: dict[tuple[str, str], dict[int, Stored]] = defaultdict(dict)
        for part in manifest.parts:
            path = folder / Path(part.file).name
            _verify(path, part)
            for key, stored in read_header(path).items():
                field, start, name = key.split(":", 2)
                self._runs[name, field][int(start)] = stored

    def read(self, name: str, field: str, start: int, out: NDArray[Any]) -> None:
        """Fill `out` from element `start` on. State that was not stored is zero, and is left."""
        for first, stored in self._runs.get((name, field), {}).items():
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

    def segments(self, name: str) -> list[dict[str, Stored]]:
        """A table's fields in each part, in order of bucket."""
        found: dict[int, dict[str, Stored]] = defaultdict(dict)
        for (owner, field), runs in self._runs.items():
            for start, stored in runs.items() if owner == name else ():
                found[start][field] = stored
        return [found[start] for start in sorted(found)]

    def steps(self, name: str) -> int:
        """How many updates a tensor has had."""
        count, most = np.zeros(1, np.int64), 0
        for start in self._runs.get((name, STEP), ()):
            self.read(name, STEP, start, count)
            most = max(most, int(count[0]))
        return most


def _verify(path: Path, part: job_pb2.Part) -> None:
    crc = size = 0
    with present(path), path.open("rb") as file:
        while block := file.read(1 << 20):
            crc, size = zlib.crc32(block, crc), size + len(block)
    if size != part.size:
        raise DamagedError(path, f"it has {size} bytes instead of {part.size}")
    if crc != part.crc32:
        raise DamagedError(path, "its checksum is wrong")
