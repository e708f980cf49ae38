"""The formats that a dataset may have, by name. Each is imported when it is first needed."""

import importlib
import inspect
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from shoal.data.formats.scan import Format, Scan
from shoal.errors import ShoalError
from shoal.proto import job_pb2

# Stands in a spec for data that is not files.
DATA_LOADER = "DataLoader"
TABLES = ("csv", "tsv", "parquet")

_FORMATS = {
    "lines": "lines.Lines",
    "csv": "csv.format.Csv",
    "tsv": "csv.format.Csv",
    "jsonl": "json_lines.JsonLines",
    "parquet": "parquet.Parquet",
    "tfrecord": "tfrecord.TfRecord",
    "recordio": "recordio.RecordIo",
}
_EXTENSIONS = {name: name for name in ("csv", "jsonl", "parquet", "tfrecord", "recordio")}
_EXTENSIONS |= {"tsv": "csv", "json": "jsonl", "tfrecords": "tfrecord"}
_MOST_OPENED = 8


def guess_format(files: Sequence[str]) -> str:
    """By the extensions or else, since text can be anything, by the bytes of a binary format."""
    found: dict[str, str] = {}
    unnamed = []
    for file in files:
        match = re.search(r"\.([a-z]+)(\.(gz|gzip|zst|zstd))?$", file.lower().partition("::")[0])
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
    module, _, attribute = _FORMATS[name].rpartition(".")
    kind = getattr(importlib.import_module(f"shoal.data.formats.{module}"), attribute)
    known = list(inspect.signature(kind).parameters)
    for option in options:
        if option not in known:
            raise ShoalError(f"format {name!r} has no option {option!r}. Choose from {known}.")
    format_: Format = kind(**({"delimiter": "\t"} if name == "tsv" else {}) | dict(options))
    return format_


def format_of(data: job_pb2.Data) -> Format:
    options = {name: json.loads(value) for name, value in data.format_options.items()}
    return make_format(data.format, options)


def _by_bytes(file: str) -> str:
    from shoal.data.formats import recordio, tfrecord

    try:
        head = Scan(file).head
    except OSError as error:
        raise ShoalError(f"Cannot read {file!r}: {error}. Check its rights.") from None
    if head.startswith(b"PAR1\x15"):
        return "parquet"
    if head.startswith(recordio.MAGIC):
        return "recordio"
    return "tfrecord" if tfrecord.is_header(head) else "lines" if head else ""
