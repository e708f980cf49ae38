"""The folder that `predict` fills. Trainers share the work through it, and need no master.

A *part* is a file of some records' outputs. It appears whole or not at all, and whoever writes it
writes the same records. So a claim only saves work, and one that a dead trainer holds stops no one.
"""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shoal.errors import ShoalError
from shoal.files import Location, create, make_folder, names_if_any, remove_folder, replacing
from shoal.urls import Url

# Readers of Parquet pass over names that begin so.
_SUCCESS, _SAMPLE, _CLAIMS = "_SUCCESS", "_shoal-sample", "_temporary"
_SAMPLED_RECORDS = 16


class Output:
    def __init__(self, folder: Location, parts: int) -> None:
        self._folder, self._own = folder, secrets.token_hex(8).encode()
        self._names = [f"part-{number:05d}.parquet" for number in range(parts)]

    def open(self, identity: str, first: pa.Table) -> None:
        """Refuse the folder unless it is empty, or has outputs of the same data, weights and code."""
        folder, ours = (
            self._folder,
            first[:_SAMPLED_RECORDS].replace_schema_metadata({"of": identity}),
        )
        there = [name for name in names_if_any(folder) if not name.startswith(".")]
        if not there and not folder.is_file():
            if not isinstance(folder, Url):
                folder.mkdir(parents=True, exist_ok=True)
            pq.write_table(ours, sink := pa.BufferOutputStream())
            create(folder / _SAMPLE, sink.getvalue().to_pybytes())
        sample = folder / _SAMPLE
        if not sample.exists() or not _alike(
            pq.read_table(pa.BufferReader(sample.read_bytes())), ours
        ):
            raise ShoalError(
                f"{str(folder)!r} has other files, or the outputs of other data, weights or code. "
                "Nothing is changed. Name another output, or remove that one. All trainers must have "
                "the same weights."
            )

    def to_write(self) -> Iterator[int]:
        """The parts that this trainer is first to claim, and then those that are still missing."""
        if missing := self._missing():
            make_folder(self._folder / _CLAIMS)
        yield from filter(self._claim, missing)
        while missing := self._missing():
            yield secrets.choice(missing)

    @contextmanager
    def writing(self, part: int, schema: pa.Schema) -> Iterator[pq.ParquetWriter]:
        path = self._folder / self._names[part]
        try:
            with (
                replacing(path, scratch=self._folder / _CLAIMS) as file,
                pq.ParquetWriter(file, schema) as writer,
            ):
                yield writer
        except FileNotFoundError:
            if self._missing():  # or else others have finished, and removed the draft
                raise

    def finish(self) -> None:
        remove_folder(self._folder / _CLAIMS)
        create(self._folder / _SUCCESS, b"")

    def _missing(self) -> list[int]:
        there = set(names_if_any(self._folder))
        return [number for number, name in enumerate(self._names) if name not in there]

    def _claim(self, part: int) -> bool:
        claim = self._folder / _CLAIMS / str(part)
        with suppress(FileNotFoundError):  # others have finished
            if not claim.exists():
                create(claim, self._own)
                return claim.read_bytes() == self._own
        return False


def _alike(theirs: pa.Table, ours: pa.Table) -> bool:
    """Floats may differ by rounding. Integers and text may differ more, as a time of day would."""
    same_form = theirs.column_names == ours.column_names and len(theirs) == len(ours)
    if not same_form or theirs.schema.metadata != ours.schema.metadata:
        return False
    for old, new in zip(theirs.columns, ours.columns, strict=True):
        while pa.types.is_fixed_size_list(new.type) and pa.types.is_fixed_size_list(old.type):
            old, new = old.combine_chunks().flatten(), new.combine_chunks().flatten()
        if pa.types.is_boolean(new.type) and old.to_pylist() != new.to_pylist():
            return False
        if pa.types.is_floating(new.type) and not (
            (old.type, len(old)) == (new.type, len(new))
            and np.allclose(old, new, rtol=1e-3, atol=1e-5, equal_nan=True)
        ):
            return False
    return True
