"""A checkpoint's tables. Each is a base and deltas, in files whose rows are in order of key."""

import math
import resource
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.checkpoint.formats.tensor_file import Chunked, Stored
from shoal.checkpoint.manifest import Locator
from shoal.checkpoint.parts import STEP, WEIGHT, Parts, Run, open_runs, write_runs
from shoal.data.permutation import scramble
from shoal.files import Location
from shoal.proto.job_pb2 import Manifest, RowFile, Table
from shoal.tensors.rows import BUCKET_SHIFT, BUCKETS, Ids

IDS, SEED = "ids", "seed"
ALL_BUCKETS = range(BUCKETS)
_CHUNK_BYTES = 4 << 20
LEAST_FILE_BYTES = 8 << 20
_READERS, _MANY_FILES = 4, 128

# Some rows in order of key: their ids, weights and optimizer state, by field.
Segment = dict[str, NDArray[Any]]


def keys(ids: Ids) -> NDArray[np.uint64]:
    return scramble(ids.view(np.uint64), 0)


def bucket_of(ids: Ids) -> NDArray[np.uint8]:
    return (keys(ids) >> np.uint64(BUCKET_SHIFT)).astype(np.uint8)


def spans(start: int, stop: int, dim: int) -> Iterator[slice]:
    """Rows in chunks."""
    step = max(1, _CHUNK_BYTES // (8 + 4 * dim))
    return (slice(at, min(stop, at + step)) for at in range(start, stop, step))


def cut(buckets: range, pieces: int) -> list[range]:
    pieces = min(len(buckets), max(1, pieces))
    ends = [buckets.start + len(buckets) * piece // pieces for piece in range(1, pieces + 1)]
    return [range(start, stop) for start, stop in pairwise([buckets.start, *ends])]


def file_ranges(buckets: range, size: int, size_of_all: int) -> list[range]:
    """The buckets of each file for `size` bytes of rows. One file's are in memory at a time."""
    each = max(LEAST_FILE_BYTES, size_of_all / max(16, len(buckets) / 8))
    return cut(buckets, math.ceil(size / each))


def rows_of(
    count: int, dim: int, field: str, chunks: Callable[[str], Iterator[NDArray[Any]]]
) -> Chunked:
    dtype, shape = ("int64", (count,)) if field == IDS else ("float32", (count, dim))
    return Chunked(dtype, shape, partial(chunks, field))


def sibling(name: str, field: str) -> str:
    """A table is named by its weight. In a state_dict its other fields are beside that."""
    return name.removesuffix(WEIGHT) + field


def counters(name: str, first_bucket: int, steps: int, seed: int) -> list[Run]:
    """What a part has of a table."""
    values = {STEP: steps, SEED: seed}
    return [Run(name, field, first_bucket, np.array([value])) for field, value in values.items()]


def write_rows(
    folder: Location, buckets: range, runs: Iterable[Run], *, delta: bool = False
) -> RowFile:
    # Named after its checkpoint, since later ones link it beside their own.
    part = write_runs(folder / f"rows-{buckets.start}.{folder.name}.safetensors", runs)
    return RowFile(
        part=part,
        home=folder.name,
        first_bucket=buckets.start,
        stop_bucket=buckets.stop,
        delta=delta,
    )


def row_files(manifest: Manifest) -> Sequence[RowFile]:
    if manifest.rows or not manifest.spec.tables:
        return manifest.rows
    return [RowFile(part=part, stop_bucket=BUCKETS) for part in manifest.parts]


def within(files: Iterable[RowFile], buckets: range) -> list[RowFile]:
    """Those that have some of these buckets, cut down to them."""
    found = []
    for file in files:
        if own := _overlap(range(file.first_bucket, file.stop_bucket), buckets):
            found.append(copy := RowFile())
            copy.CopyFrom(file)
            copy.first_bucket, copy.stop_bucket = own.start, own.stop
    return found


class Layer:
    """Rows of one table in order of key. Only those of `buckets` count."""

    def __init__(
        self, fields: Mapping[str, NDArray[Any] | Stored], buckets: range = ALL_BUCKETS
    ) -> None:
        self.fields, self._buckets = fields, buckets

    def span(self, buckets: range = ALL_BUCKETS) -> slice:
        own = _overlap(self._buckets, buckets)
        return slice(self._starts[own.start], self._starts[own.stop]) if own else slice(0, 0)

    def read(self, fields: Iterable[str], span: slice) -> Segment:
        """State that was not stored is left out."""
        return {field: self.fields[field][span] for field in fields if field in self.fields}

    @cached_property
    def _starts(self) -> list[int]:
        ids, counts = self.fields[IDS], np.zeros(BUCKETS, np.int64)
        for span in spans(0, ids.shape[0], 30):
            counts += np.bincount(bucket_of(ids[span]), minlength=BUCKETS)
        return [0, *counts.cumsum().tolist()]


class Layers(NamedTuple):
    """A table. Where several layers have an id, the first counts."""

    all: Sequence[Layer]
    dim: int

    def count(self, buckets: range = ALL_BUCKETS) -> int:
        return sum(map(len, self.column(IDS, buckets)))

    def column(self, field: str, buckets: range = ALL_BUCKETS) -> Iterator[NDArray[Any]]:
        """In order of key, and in chunks of whole buckets."""
        rows = sum(span.stop - span.start for _, span in self._spans(buckets))
        for some in cut(buckets, rows * (8 + 4 * self.dim) // _CHUNK_BYTES):
            found = self._spans(some)
            values = [layer.fields[field][span] for layer, span in found]
            if len(values) > 1:
                ids = values if field == IDS else [layer.fields[IDS][span] for layer, span in found]
                hashed = keys(np.concatenate(ids))
                hashed = hashed[order := np.argsort(hashed, kind="stable")]
                first = np.concatenate(([True], hashed[1:] != hashed[:-1]))
                values = [np.concatenate(values).take(order[first], axis=0)]
            yield from values

    def runs(self, name: str, fields: Iterable[str], buckets: range) -> list[Run]:
        count, column = self.count(buckets), partial(self.column, buckets=buckets)
        return [Run(name, f, buckets.start, rows_of(count, self.dim, f, column)) for f in fields]

    def _spans(self, buckets: range) -> list[tuple[Layer, slice]]:
        found = ((layer, layer.span(buckets)) for layer in self.all)
        return [(layer, span) for layer, span in found if span.start < span.stop]


class StoredTable:
    def __init__(self, parts: Parts, table: Table, layers: Sequence[Layer]) -> None:
        self.dim, self.layers = table.dim, Layers(layers, table.dim)
        self.steps, self.seed = parts.steps(table.name), parts.number(table.name, SEED)

    def mapped(self) -> list[Segment]:
        """Newest first. These stay readable when the checkpoint is pruned."""
        return [
            {
                f: stored.mapped()[span]
                for f, stored in layer.fields.items()
                if isinstance(stored, Stored)
            }
            for layer in self.layers.all
            if (span := layer.span()).start < span.stop
        ]


def open_each(locator: Locator, files: Iterable[RowFile]) -> Iterator[dict[str, Layer]]:
    """Each file's layers by table. The next few are fetched and checked meanwhile."""
    begun: deque[Future[dict[str, Layer]]] = deque()
    with ThreadPoolExecutor(_READERS) as pool:
        for file in files:
            begun.append(pool.submit(_open, locator, file))
            if len(begun) == _READERS:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()


def _open(locator: Locator, file: RowFile) -> dict[str, Layer]:
    tables: dict[str, dict[str, Stored]] = {}
    for (name, field, _), stored in open_runs(locator, file.part).items():
        if field not in (STEP, SEED):
            tables.setdefault(name, {})[field] = stored
    buckets = range(file.first_bucket, file.stop_bucket)
    return {name: Layer(fields, buckets) for name, fields in tables.items() if IDS in fields}


def open_tables(parts: Parts, manifest: Manifest) -> dict[str, StoredTable]:
    """Under each of their names."""
    if len(row_files(manifest)) > _MANY_FILES:  # all stay open, and the usual soft limit is 1,024
        resource.setrlimit(
            resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2
        )
    files = list(open_each(parts.locator, row_files(manifest)))
    found: dict[str, StoredTable] = {}
    for table in manifest.spec.tables:
        layers = [file[table.name] for file in reversed(files) if table.name in file]
        found |= dict.fromkeys((table.name, *table.aliases), StoredTable(parts, table, layers))
    return found


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))
