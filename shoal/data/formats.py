"""The formats that a dataset may have, by name."""

import inspect
import json
from collections.abc import Mapping
from typing import Any

from shoal.data.lines import Lines
from shoal.errors import ShoalError
from shoal.proto import job_pb2

# Stands in a spec for data that is not files.
DATA_LOADER = "DataLoader"

_FORMATS = {"lines": Lines}
# Read as lines, these would silently give headers or broken rows as records.
_NEED_A_FORMAT = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".tfrecord", ".tfrecords")


def guess_format(files: tuple[str, ...]) -> str:
    for file in files:
        if file.lower().endswith(_NEED_A_FORMAT):
            raise ShoalError(
                f"Shoal has no reader for the format of {file!r}. To get each of its lines as a "
                "record, any header included, pass format='lines'."
            )
    return "lines"


def make_format(name: str, options: Mapping[str, Any]) -> Lines:
    if name not in _FORMATS:
        raise ShoalError(f"Shoal has no format {name!r}. Choose from {sorted(_FORMATS)}.")
    known = list(inspect.signature(_FORMATS[name]).parameters)
    for option in options:
        if option not in known:
            raise ShoalError(f"format {name!r} has no option {option!r}. Choose from {known}.")
    return _FORMATS[name](**options)


def format_of(data: job_pb2.Data) -> Lines:
    options = {name: json.loads(value) for name, value in data.format_options.items()}
    return make_format(data.format, options)
