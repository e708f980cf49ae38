"""What a session tells its trainer: the next thing to act on, and the result of a push."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from shoal.data.catalog import Catalog
from shoal.data.plan import BatchId, Plan
from shoal.files import Location
from shoal.proto.job_pb2 import Window
from shoal.proto.master_pb2 import Call, NextReply


class Planned(NamedTuple):
    """The job has taken this trainer in. This comes first, and again for each segment of a stream."""

    plan: Plan
    catalog: Catalog
    dir: Location


class Connected(NamedTuple):
    """There are new lanes: at the start, after a failed call, and after a rollback or a resize."""

    generation: int
    memory: memoryview  # weights arrive in its first half, and gradients leave from its second
    lends: bool  # whether a push may lend gradients, since no shard reads that memory


class Update(Struct):
    """New weights are in the lanes' memory."""

    step: int
    changed: Sequence[bytes]  # for each reply, a byte for each tensor: whether it was sent
    means: Mapping[str, float]  # over the epoch so far
    windows: Sequence[Window]  # for the trainer that writes the log


# A BatchId gets one `push` or one `fail`. A Call, which is a job hook or a task of validation, gets
# one `answer` or one `fail`. A NextReply has the master's news. Only a draft in it needs a response.
Event = BatchId | Update | NextReply | Call | Connected | Planned
