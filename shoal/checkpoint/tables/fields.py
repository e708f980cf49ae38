"""What a table stores for each row."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.checkpoint.formats.tensor_file import Chunked
from shoal.checkpoint.parts import WEIGHT
from shoal.data.permutation import scramble
from shoal.proto.job_pb2 import Group, Table
from shoal.tensors.rows import BUCKET_SHIFT, Ids
from shoal.update_rules.registry import group_state, rule_of

IDS, SEED = "ids", "seed"
STAMP = "stamp"  # the table's clock when the row was last trained

# Some rows in order of key, by field.
Segment = dict[str, NDArray[Any]]


class Field(NamedTuple):
    dtype: str
    shape: tuple[int, ...] = ()
    first: float = 0  # its value in a new row, and where it was not stored

    def chunked(self, rows: int, chunks: Callable[[], Iterable[NDArray[Any]]]) -> Chunked:
        return Chunked(self.dtype, (rows, *self.shape), chunks)


def fields_of(table: Table, groups: Sequence[Group] = ()) -> dict[str, Field]:
    """The id, the stamp, the weights and any optimizer state, in that order."""
    fields = {IDS: Field("int64"), STAMP: Field("uint32")}
    fields[WEIGHT] = Field(table.dtype or "float32", (table.dim,))
    if table.HasField("group"):
        rule = rule_of(group := groups[table.group])
        first = group.options[rule.first_state] if rule.first_state else 0
        state = Field("float32", () if rule.row_wise else (table.dim,), first)
        fields |= dict.fromkeys(group_state(group), state)
    return fields


def keys(ids: Ids) -> NDArray[np.uint64]:
    return scramble(ids.view(np.uint64), 0)


def bucket_of(ids: Ids) -> NDArray[np.uint8]:
    return (keys(ids) >> np.uint64(BUCKET_SHIFT)).astype(np.uint8)


def sibling(name: str, field: str) -> str:
    """A table is named by its weight. In a state_dict its other fields are beside that."""
    return name.removesuffix(WEIGHT) + field
