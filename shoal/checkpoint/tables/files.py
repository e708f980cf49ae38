"""The files that have a checkpoint's rows."""

import math
import resource
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from shoal.checkpoint.formats.tensor_file import Stored
from shoal.checkpoint.manifest import Locator
from shoal.checkpoint.parts import STEP, Parts, Run, open_runs, write_runs
from shoal.checkpoint.tables.fields import IDS, SEED, fields_of
from shoal.checkpoint.tables.layers import Layer, Layers, cut, overlap
from shoal.checkpoint.tables.metadata import Metadata
from shoal.files import Location
from shoal.proto.job_pb2 import Manifest, RowFile
from shoal.tensors.rows import BUCKETS

LEAST_FILE_BYTES = 8 << 20
_READERS, _MANY_FILES = 4, 128

# Each file's layers by table, under what tells the file and its buckets from all others.
OpenFiles = dict[tuple[str, int, int, int], dict[str, Layer]]


def file_ranges(buckets: range, size: int, size_of_all: int) -> list[range]:
    """The buckets of each file for `size` bytes of rows. One file's are in memory at a time."""
    each = max(LEAST_FILE_BYTES, size_of_all / max(16, len(buckets) / 8))
    return cut(buckets, math.ceil(size / each))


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
        if own := overlap(range(file.first_bucket, file.stop_bucket), buckets):
            found.append(copy := RowFile())
            copy.CopyFrom(file)
            copy.first_bucket, copy.stop_bucket = own.start, own.stop
    return found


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


def open_tables(parts: Parts, manifest: Manifest, opened: OpenFiles) -> dict[str, Layers]:
    """Under each of their names. Files in `opened` are not read again, and it is left with these."""
    if len(row_files(manifest)) > _MANY_FILES:  # all stay open, and the usual soft limit is 1,024
        resource.setrlimit(
            resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2
        )
    wanted = {
        (f.part.file, f.part.crc32, f.first_bucket, f.stop_bucket): f for f in row_files(manifest)
    }
    new = {key: file for key, file in wanted.items() if key not in opened}
    opened.update(zip(new, open_each(parts.locator, new.values()), strict=True))
    for key in opened.keys() - wanted.keys():
        del opened[key]
    files = [opened[key] for key in wanted]
    found: dict[str, Layers] = {}
    for table in manifest.spec.tables:
        layers = [file[table.name] for file in reversed(files) if table.name in file]
        fields, metadata = fields_of(table, manifest.spec.groups), Metadata.read(parts, table.name)
        found |= dict.fromkeys((table.name, *table.aliases), Layers(layers, fields, metadata))
    return found
