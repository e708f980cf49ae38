"""The formats that a dataset may have, by name. To add one, write its module and an entry here."""

import inspect
import json
import pkgutil
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from shoal.data.formats import recordio, tfrecord
from shoal.data.formats.scan import Format, Scan, by_magic
from shoal.errors import ShoalError, StorageError
from shoal.proto import job_pb2

# Stands in a spec for data that is not files.
DATA_LOADER = "DataLoader"
_MOST_OPENED = 8


class Entry(NamedTuple):
    where: str  # "module:Class", imported when first needed, since pyarrow is slow to load
    extensions: tuple[str, ...] = ()
    magic: bytes = b""  # what every file of a binary format starts with
    is_start: Callable[[bytes], bool] | None = None  # for a binary format that has no magic
    defaults: Mapping[str, Any] = {}  # of its options


_FORMATS = {
    "lines": Entry("lines:Lines"),
    "csv": Entry("csv.format:Csv", ("csv", "tsv")),
    "tsv": Entry("csv.format:Csv", defaults={"delimiter": "\t"}),
    "jsonl": Entry("json_lines:JsonLines", ("jsonl", "json")),
    "parquet": Entry("parquet:Parquet", ("parquet",), magic=b"PAR1\x15"),
    "tfrecord": Entry("tfrecord:TFRecord", ("tfrecord", "tfrecords"), is_start=tfrecord.is_header),
    "recordio": Entry("recordio:RecordIO", ("recordio",), magic=recordio.MAGIC),
}
_EXTENSIONS = {end: name for name, entry in _FORMATS.items() for end in entry.extensions}
_MAGICS = {entry.magic: name for name, entry in _FORMATS.items() if entry.magic}


def guess_format(files: Sequence[str]) -> str:
    """By the extensions or else, since text can be anything, by the bytes of a binary format."""
    found: dict[str, str] = {}
    unnamed = []
    for file in files:
        match = re.search(r"\.([a-z0-9]+)(\.(gz|gzip|zst|zstd))?$", file.lower().partition("::")[0])
        if name := _EXTENSIONS.get(match[1] if match else ""):
            found.setdefault(name, file)
        else:
            unnamed.append(file)
    for file in unnamed[:_MOST_OPENED]:
        if name := _by_bytes(file):
            found.setdefault(name, file)
    if len(found) > 1:
        kinds = " and ".join(f"{file!r} is {name}" for name, file in found.items())
        raise ShoalError(
            f"A dataset has one format, but {kinds}. Choose the files, or pass format=."
        )
    return next(iter(found), "lines")


def make_format(name: str, options: Mapping[str, Any]) -> Format:
    if name not in _FORMATS:
        raise ShoalError(f"Shoal has no format {name!r}. Choose from {sorted(_FORMATS)}.")
    kind: type[Format] = pkgutil.resolve_name(f"shoal.data.formats.{_FORMATS[name].where}")
    known = list(inspect.signature(kind).parameters)
    for option in options:
        if option not in known:
            raise ShoalError(f"format {name!r} has no option {option!r}. Choose from {known}.")
    return kind(**{**_FORMATS[name].defaults, **options})


def format_of(data: job_pb2.Data) -> Format:
    options = {name: json.loads(value) for name, value in data.format_options.items()}
    return make_format(data.format, options)


def refuse_binary_as_text(name: str, file: Scan) -> None:
    is_text = not (_FORMATS[name].magic or _FORMATS[name].is_start)
    if is_text and (found := by_magic(file.head, _MAGICS)):
        title = _FORMATS[found].where.partition(":")[2]
        raise file.refusal(f"is {title}, not text", f"Pass format={found!r}.")


def _by_bytes(file: str) -> str:
    try:
        head = Scan(file).head
    except OSError as error:
        raise StorageError(f"Cannot read {file!r}: {error}. Check its rights.") from None
    tested = (name for name, entry in _FORMATS.items() if entry.is_start and entry.is_start(head))
    return by_magic(head, _MAGICS) or next(tested, "lines" if head else "")
