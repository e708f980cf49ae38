"""A checkpoint's tensors. They are keyed by name and offset, so any number of shards can read them."""

import zlib
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from shoal.checkpoint.manifest import DamagedError
from shoal.checkpoint.tensor_file import Slot, widest_first, write_tensors
from shoal.proto import job_pb2

WEIGHT, STEP = "weight", "step"  # the other fields are named by torch's optimizers
_READ_ELEMENTS = 1 << 22


class Run(NamedTuple):
    """Values of one field of a tensor, from element `start` of the flattened tensor on."""

    name: str
    field: str
    start: int
    values: NDArray[Any]


def write_part(folder: Path, number: int, runs: Iterable[Run]) -> job_pb2.Part:
    """The file is not synced yet."""
    arrays = {f"{run.field}:{run.start}:{run.name}": run.values for run in runs}
    slots = [Slot(key, values.dtype.name, [values.size]) for key, values in arrays.items()]
    slots.sort(key=widest_first)
    path = part_path(folder, number)
    with path.open("wb") as file:
        crc = write_tensors(file, slots, (arrays[slot.key] for slot in slots))
        return job_pb2.Part(file=path.name, size=file.tell(), crc32=crc)


def part_path(folder: Path, number: int) -> Path:
    return folder / f"part-{number}.safetensors"


class Parts:
    """Reads a checkpoint's tensors. Raises DamagedError unless every file is as it was written."""

    def __init__(self, folder: Path, manifest: job_pb2.Manifest) -> None:
        self._runs: dict[tuple[str, str], list[tuple[int, int, Path, str]]] = defaultdict(list)
        for part in manifest.parts:
            path = folder / Path(part.file).name
            _verify(path, part)
            with safe_open(path, "numpy") as file:
                for key in file.keys():  # noqa: SIM118 (it is no dict)
                    field, start, name = key.split(":", 2)
                    (count,) = file.get_slice(key).get_shape()
                    self._runs[name, field].append((int(start), count, path, key))

    def read(self, name: str, field: str, start: int, out: NDArray[Any]) -> None:
        """Fill `out` from element `start` on. State that was not stored is zero, and is left."""
        for first, count, path, key in self._runs.get((name, field), ()):
            stop = min(first + count, start + out.size)
            for low in range(max(first, start), stop, _READ_ELEMENTS):
                high = min(stop, low + _READ_ELEMENTS)
                out[low - start : high - start] = _slice(path, key, low - first, high - first)

    def tensor(self, tensor: job_pb2.Tensor, field: str = WEIGHT) -> NDArray[Any]:
        values = np.zeros(tuple(tensor.shape), tensor.dtype)
        self.read(tensor.name, field, 0, values.reshape(-1))
        return values

    def steps(self, name: str) -> int:
        """How many updates a tensor has had."""
        runs = self._runs.get((name, STEP), ())
        return max((int(_slice(path, key, 0, 1)[0]) for _, _, path, key in runs), default=0)


def _slice(path: Path, key: str, start: int, stop: int) -> Any:
    # Opened anew each time: mapped pages count against the process until it closes the file.
    try:
        with safe_open(path, "numpy") as file:
            return file.get_slice(key)[start:stop]
    except FileNotFoundError:
        raise DamagedError(path, "it is missing") from None


def _verify(path: Path, part: job_pb2.Part) -> None:
    crc = size = 0
    try:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                crc, size = zlib.crc32(block, crc), size + len(block)
    except FileNotFoundError:
        raise DamagedError(path, "it is missing") from None
    if size != part.size:
        raise DamagedError(path, f"it has {size} bytes instead of {part.size}")
    if crc != part.crc32:
        raise DamagedError(path, "its checksum is wrong")
