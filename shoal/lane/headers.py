"""The headers on a lane. The first request is a protobuf Fence; all later ones are Exchanges.

They are MessagePack arrays: at every step, protobuf's fields would cost more than a small update.
"""

import math
import struct
from collections.abc import Iterable
from enum import IntEnum
from typing import Annotated, Any

import msgspec
from google.protobuf import message

from shoal.proto import job_pb2
from shoal.tensors.rows import UNBOUNDED, Bounds

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
_Size = Annotated[float, msgspec.Meta(ge=0, le=1e30)]


class Merge(IntEnum):
    """How a step merges a buffer. A push has this in the buffer's byte of `present`."""

    MEAN = 1
    INCREASE = 2
    LAST = 3
    # For an optimizer's state under local steps.
    FIRST = 4  # its counters, since only a step's later rounds can be short
    MEAN_OF_CHANGED = 5  # a round that has not used a parameter may have no state for it


class _Header(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    pass


class RowsHeader(_Header):
    """Stands for `count` ids, a row of `width` for each, and with a min_count their sightings."""

    table: bool  # or else a dense tensor
    number: _Count
    count: _Count
    width: _Count
    bounds: Bounds = UNBOUNDED


class Push(_Header):
    epoch: int
    task: int
    index: int
    records: int  # 0 if the batch is skipped
    present: bytes  # a byte for each tensor: whether its gradient or new value follows
    metrics: dict[str, float] = {}
    options: bytes = b""  # the spec's if empty: see update_rules.registry.pack_options
    skips: tuple[job_pb2.Skip, ...] = ()
    # These count once the batch is applied, so a sync job always meets them at the same step.
    stop: bool = False
    save: bool = False
    weight: _Size = 0.0  # in its step and in means. If 0, its records
    clip: _Size = 0.0  # sync: the largest norm of the step's gradient, or 0 for any
    scores: tuple[bytes, ...] = ()  # a stream's metrics on this batch: see shoal/job/scores.py
    computed_at: int | None = None  # async: its weights' step, if staleness is to lower its rate
    shares: dict[str, float] = {}  # of a round's weight, for each metric


class Exchange(_Header):
    push: Push | None = None  # none in a plain pull
    term: int = 0
    barrier: int = 0
    # Sync: the step that the trainer is at. The one before is complete on every shard, so a shard
    # that has not applied it yet does so now.
    step: int = 0
    wait: bool = False  # sync: answer when the step is complete, or after a short while
    # The push's gradients of single rows or, without a push, a lookup: ids of tables. Its reply
    # is followed by their rows alone.
    rows: tuple[RowsHeader, ...] = ()
    logged: int | None = None  # from the trainer that writes the log: the step of its last line
    exact: bool = False  # the reply is not to be compressed
    averaged: bool = False  # send the model average in place of the weights
    stop: bool = False  # as in Push, for a trainer that has no batch in hand
    save: bool = False
    norm: float | None = None  # sync: of the step before, without which a clipped step must wait


class Reply(_Header):
    step: int = 0
    changed: bytes = b""  # a byte for each tensor: whether its new value follows
    seconds: float = 0.0  # that the shard took, with the wait for other requests
    means: dict[str, float] = {}  # from the first shard: over the epoch so far
    complete: bool = False  # sync: all gradients of `step` have arrived
    waited: float = 0.0  # sync: for other trainers' gradients
    halt: bool = False  # go back to the master: the job needs a barrier
    rows: tuple[RowsHeader, ...] = ()  # of dense tensors that have changed only there
    windows: tuple[job_pb2.Window, ...] = ()  # from the first shard: the whole ones after `logged`
    refusal: str = ""
    # Sync, where steps are clipped: its terms of a complete step's norm, and the last step's norm.
    norm_terms: bytes = b""
    norm: float | None = None


def norm_of(terms: Iterable[bytes]) -> float:
    """Of the step's summed gradient, from every shard's terms."""
    return math.sqrt(math.fsum(term for (term,) in struct.iter_unpack("<d", b"".join(terms))))


def _parse(kind: Any, data: Any) -> Any:
    try:
        return kind.FromString(data)
    except message.DecodeError as error:
        raise ValueError(error) from None


encode = msgspec.msgpack.Encoder(enc_hook=lambda inner: inner.SerializeToString()).encode
decode_exchange = msgspec.msgpack.Decoder(Exchange, dec_hook=_parse).decode
decode_reply = msgspec.msgpack.Decoder(Reply, dec_hook=_parse).decode
# What those two raise.
MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
