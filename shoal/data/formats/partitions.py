"""The columns that folders such as `day=2026-12-01` stand for."""

import re
from urllib.parse import unquote

import pyarrow as pa

from shoal.data.formats.columns import Column

_NULL = "__HIVE_DEFAULT_PARTITION__"


def partitions_of(path: str) -> dict[str, str | None]:
    folders = (name.partition("=") for name in path.partition("::")[0].split("/")[:-1])
    values = {unquote(name): unquote(value) for name, equals, value in folders if name and equals}
    return {name: None if value == _NULL else value for name, value in values.items()}


def column_of(name: str, value: str | None) -> Column:
    """It is stored as text. As in pyarrow, it becomes int32 if that holds every folder's value."""
    whole = value and re.fullmatch("-?[0-9]{1,10}", value) and abs(int(value)) < 2**31
    kind = pa.null() if value is None else pa.int32() if whole else pa.string()
    return Column(name, kind, style="")
