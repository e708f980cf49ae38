"""Takes one rule out of the protocol. The simulation must notice each."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

from shoal.checkpoint import folders, pruning
from shoal.checkpoint.tables.metadata import Metadata
from shoal.data.stream.log import Log
from shoal.data.stream.taken import TakenFiles
from shoal.errors import StorageError
from shoal.job.record import JobRecord
from shoal.master import decisions
from shoal.master.blame import Blame
from shoal.master.checkpoints import files as checkpoints
from shoal.master.training import Training
from shoal.proto.job_pb2 import Job
from shoal.pserver.refusal import RefusedError
from shoal.pserver.shard import Shard
from shoal.pserver.tables.chain import Chain
from shoal.pserver.tables.counts import Counts
from shoal.pserver.tables.snapshot import TableSnapshot
from tests.simulation.store import Server


def _wrap(owner, name, wrapper):
    original = getattr(owner, name)
    return patch.object(owner, name, lambda *args, **kw: wrapper(original, *args, **kw))


def load_once():
    def load(original, shard, request):
        if request.fence.generation == shard._generation:
            shard._state = None
        return original(shard, request)

    return _wrap(Shard, "load", load)


@contextmanager
def refuse_old_requests():
    def admit(shard, generation, term):
        if not shard._state:
            raise RefusedError
        return shard._state

    def exchange(original, shard, lane, request, rows):
        if shard._state and len(lane.buffer.seen) != len(shard._state.blocks.pieces):
            raise RefusedError  # the kernels would write out of bounds
        return original(shard, lane, request, rows)

    def hear(original, training, request, now):
        if request.HasField("last") and (loaded := training._loaded):
            request.last.generation, request.last.term = loaded.generation, training._term
        return original(training, request, now)

    with (
        patch.object(Shard, "_admit", admit),
        _wrap(Shard, "exchange", exchange),
        _wrap(Training, "hear", hear),
    ):
        yield


def compare_on_write():
    def write(original, server, key, value, lease, expect):
        return original(server, key, value, lease, {} if key == "job" else expect)

    return _wrap(Server, "write", write)


def equal_ledgers():
    return patch.object(checkpoints, "common_ledger", lambda ledgers: ledgers[0])


def prune_only_older():
    def prune(job_dir, committed, keep, damaged):
        others = [name for name in folders.attempts(job_dir) if name != committed]
        for name in others[keep - 1 :]:
            pruning.remove(job_dir, name)

    return patch.object(pruning, "prune", prune)


def finish_with_pointer():
    def write(original, record, **changes):
        if changes.get("state") == Job.FINISHED:
            changes = {"state": Job.FINISHED, "reason": changes["reason"]}
        original(record, **changes)

    return _wrap(JobRecord, "write", write)


def wait_for_checkpoints():
    def visible(original, files, last, expected):
        if expected:  # only a term's first look takes what it cannot see for absent
            return original(files, last, expected)
        try:
            return original(files, None, False)
        except StorageError:
            return []

    return _wrap(checkpoints.CheckpointFiles, "_visible", visible)


def ask_a_witness():
    return patch.object(Blame, "_witnesses", lambda *_: set())


def save_before_resigning():
    def decide(original, now):
        return decisions.Action.RESIGN if now.leaving else original(now)

    return _wrap(decisions, "next_action", decide)


def roll_back_rows():
    def load(original, shard, request):
        old, reply = shard._state, original(shard, request)
        if old and (old.slot, old.slots) == (request.slot, request.slots):
            shard._state.tables = old.tables
        return reply

    return _wrap(Shard, "load", load)


def copy_rows_aside():
    def read(snapshot, rows, out):
        snapshot._table.store.read(rows, 0, out)

    return patch.object(TableSnapshot, "_read", read)


def build_on_committed():
    def is_committed(chain, files):
        return True

    return patch.object(Chain, "_is_committed", is_committed)


def honour_floors():
    return patch.object(Metadata, "are_alive", lambda _, ids, stamps: np.ones(len(ids), bool))


def restore_counts():
    return _wrap(Counts, "__init__", lambda original, counts, *stored: original(counts))


def spare_named_files():
    return patch.object(pruning, "_borrowed", lambda folder, there: set())


def remember_taken_files():
    def catch_up(original, log, least):
        new = not log.last.number
        original(log, least)
        log.taken = TakenFiles() if new else log.taken

    return _wrap(Log, "catch_up", catch_up)


SABOTAGE = {
    rule.__name__: rule
    for rule in (
        load_once,
        refuse_old_requests,
        compare_on_write,
        equal_ledgers,
        prune_only_older,
        finish_with_pointer,
        wait_for_checkpoints,
        ask_a_witness,
        save_before_resigning,
        roll_back_rows,
        copy_rows_aside,
        build_on_committed,
        spare_named_files,
        honour_floors,
        restore_counts,
        remember_taken_files,
    )
}
