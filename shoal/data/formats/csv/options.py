"""The `format_options` of a CSV file. One that is None is worked out from the file."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shoal.data.formats.columns import ColumnFormat, name_list
from shoal.data.formats.scan import MOST_RECORD_BYTES, switch
from shoal.data.formats.text import Text
from shoal.errors import ShoalError, whole_number


@dataclass(kw_only=True)
class CsvOptions(ColumnFormat):
    header: bool | None = None
    delimiter: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    quoting: bool | str = True
    skip_rows: int | None = None
    column_names: Sequence[str] | None = None
    column_types: Mapping[str, str] | None = None
    columns: Sequence[str] | None = None
    max_record_bytes: int = MOST_RECORD_BYTES
    max_columns: int = 1 << 16

    def __post_init__(self) -> None:
        super().__init__(self.columns, self.column_types)
        if self.delimiter is not None:
            if not re.fullmatch(r"[\x01-\t -!#-~]", str(self.delimiter)):
                raise ShoalError(f"delimiter must be one ASCII character, not {self.delimiter!r}.")
            self.delimiter = str(self.delimiter)
        if self.decimal not in (None, ".", ","):
            raise ShoalError(f"decimal must be '.' or ',', not {self.decimal!r}.")
        if self.header is not None:
            switch("header", self.header)
        if self.skip_rows is not None:
            whole_number("skip_rows", self.skip_rows, 0)
        if self.column_names is not None:
            name_list("column_names", self.column_names)
        if self.quoting != "backslash":
            switch("quoting", self.quoting)
        whole_number("max_columns", self.max_columns, 1)
        self.text = Text(self.encoding, self.max_record_bytes)
