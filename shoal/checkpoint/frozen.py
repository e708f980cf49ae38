"""The weights that no optimizer has. A job stores them once, in a file that is named by its content."""

import hashlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, cast

from numpy.typing import NDArray

from shoal.checkpoint.formats.tensor_file import Chunked, write_tensors
from shoal.checkpoint.manifest import DamagedError
from shoal.checkpoint.parts import WEIGHT, Parts, Run, entries_of
from shoal.errors import ShoalError, as_storage_error
from shoal.files import Location, link, names, replacing, sync
from shoal.proto.job_pb2 import Manifest, Part, Tensor
from shoal.tensors.blocks import is_frozen, length_of

_FOLDER = "frozen"


class _Digest:
    def __init__(self) -> None:
        self.sha256, self.size = hashlib.sha256(), 0

    def write(self, data: bytes) -> None:
        self.sha256.update(data)
        self.size += len(data)


def run_of(tensor: Tensor, read: "partial[NDArray[Any]]") -> Run:
    """Its values are read only when they are written, so that one tensor at a time is in memory."""
    return Run(
        tensor.name, WEIGHT, 0, Chunked(tensor.dtype, (length_of(tensor),), lambda: [read()])
    )


def describe(runs: Sequence[Run]) -> Part:
    crc = write_tensors(cast(BinaryIO, digest := _Digest()), entries_of(runs))
    return Part(file=f"{digest.sha256.hexdigest()[:16]}.safetensors", size=digest.size, crc32=crc)


def store(job_dir: Location, runs: Sequence[Run], part: Part) -> None:
    if not (path := _place(job_dir, part)).exists():
        with replacing(path) as file:
            write_tensors(file, entries_of(runs))


def open_frozen(near: Location, part: Part) -> Parts:
    """`near` is the job's folder, or a checkpoint in it."""
    try:
        return Parts(_find(near, part).parent, Manifest(parts=[part]))
    except DamagedError as error:  # an earlier checkpoint would be no better
        raise ShoalError(f"{error}. It has the job's frozen weights. Restore it.") from None


def adopt(job_dir: Location, checkpoint: Location, theirs: Manifest, ours: Manifest) -> None:
    """Make a checkpoint's frozen weights those of the job, and of its manifest."""
    if theirs.HasField("frozen"):
        ours.frozen.CopyFrom(theirs.frozen)
        if not (path := _place(job_dir, ours.frozen)).exists():
            link(_find(checkpoint, ours.frozen), path)
            sync(path.parent)
    elif tensors := list(filter(is_frozen, theirs.spec.tensors)):
        parts = Parts(checkpoint, theirs)
        runs = [run_of(tensor, partial(parts.tensor, tensor)) for tensor in tensors]
        ours.frozen.CopyFrom(describe(runs))
        store(job_dir, runs, ours.frozen)


def _place(job_dir: Location, part: Part) -> Location:
    (job_dir / _FOLDER).mkdir(exist_ok=True)
    sync(job_dir)
    return job_dir / _FOLDER / Path(part.file).name


def _find(near: Location, part: Part) -> Location:
    name = Path(_FOLDER, Path(part.file).name)
    near = near.resolve() if isinstance(near, Path) else near
    with as_storage_error("the job's frozen weights"):
        for folder in (near, *near.parents):
            if (folder / name).exists():
                return folder / name
        names(near)  # or the storage is only away
    raise ShoalError(
        f"{str(near)!r} needs {str(name)!r} from its job's folder, which has the weights that are in "
        "no optimizer. Copy that too, or use `shoal export` to make one whole file."
    )
