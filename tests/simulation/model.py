"""A model in numpy whose weights show every mistake.

Each shard holds a tensor that counts how often each record was applied, and one that Adam moves by a
gradient which depends on all the weights.
"""

import numpy as np

from shoal.checkpoint.parts import WEIGHT, Run, write_part
from shoal.checkpoint.tables.files import write_rows
from shoal.checkpoint.tables.layers import ALL_BUCKETS
from shoal.data.formats.registry import DATA_LOADER
from shoal.data.plan import BatchId
from shoal.data.stream.segments import SegmentReader
from shoal.errors import ShoalError
from shoal.lane.headers import Push
from shoal.master.stream.supply import keys_of
from shoal.proto import job_pb2
from shoal.proto.master_pb2 import Call, NextReply, Verdict
from shoal.trainer.client.events import Connected, Planned
from tests.simulation import hooks, table

COPIES = 3  # the most shards that a run has
SGD = {"lr": 1, "weight_decay": 0, "maximize": 1, "momentum": 0, "dampening": 0, "nesterov": 0}
ADAM = {"lr": 0.1, "weight_decay": 0, "maximize": 0, "beta1": 0.9, "beta2": 0.99, "eps": 1e-8}


def make_spec(records, batch_size, batches_per_step):
    adam = ADAM | {"amsgrad": 0, "decoupled_weight_decay": 0}
    return job_pb2.Spec(
        data=job_pb2.Data(format=DATA_LOADER, length=records, batch_size=batch_size, shuffle=True),
        tensors=[
            job_pb2.Tensor(name=f"{name}{copy}", shape=[records], dtype="float32", group=group)
            for group, name in enumerate(("count", "mix"))
            for copy in range(COPIES)
        ],
        groups=[
            job_pb2.Group(optimizer="SGD", options=SGD),
            job_pb2.Group(optimizer="Adam", options=adam),
        ],
        batches_per_step=batches_per_step,
    )


def expected_counts(plan, ledger, records):
    """How often each of the plan's records has been applied, according to a ledger."""
    counts = np.full(records, ledger.epoch - plan.first_epoch)
    for task in range(plan.tasks):
        batches = plan.size(task) if task < ledger.watermark else ledger.open.get(task, 0)
        counts[plan.task_records(ledger.epoch, task)[: batches * plan.batch_size]] += 1
    return counts


class Model:
    def __init__(self, spec, counts_of, stop=None, work=lambda: None, mix=0, clipped=False):
        """`stop` is who ends the job early, "hook" or "push". `work` takes the time of a call.

        `counts_of(plan, ledger)` is what the counts should be, and `mix` Adam's tensors' first value.
        """
        self._spec, self._counts_of, self._stop, self._work = spec, counts_of, stop, work
        self._size, self._reader = spec.tensors[0].shape[0], None
        self._clip = 1e9 if clipped and spec.batches_per_step else 0.0  # so the counts stay whole
        self._weights = np.zeros((2 * COPIES, self._size), np.float32)
        self._weights[COPIES:] = mix

    def write_initial(self, folder):
        """As in a real trainer, these are the weights that it has now."""
        assert not self._weights[:COPIES].any(), (
            "P1: trained weights would be taken for initial values"
        )
        held = zip(self._spec.tensors, self._weights, strict=True)
        runs = [Run(tensor.name, WEIGHT, 0, values) for tensor, values in held]
        if not self._spec.tables:
            return job_pb2.Manifest(parts=[write_part(folder, 0, runs)])
        part = write_part(folder, 0, runs + table.initial_runs())
        return job_pb2.Manifest(parts=[part], rows=[write_rows(folder, ALL_BUCKETS, [])])

    def batches(self, session):
        """Yield each batch for the caller to push, and act on the session's other events."""
        for event in session.events():
            match event:
                case BatchId():
                    yield event
                case Planned():
                    self._plan = event.plan
                    if (segment := event.catalog.segment).number:
                        self._reader = SegmentReader(self._spec.data, segment, event.dir)
                case Connected():
                    rows = np.frombuffer(event.memory, np.float32).reshape(2, 2 * COPIES, -1)
                    self._weights, self._gradients = rows[:, :, : self._size]
                case NextReply() if event.HasField("hooks"):
                    self._hooks = event.hooks
                case NextReply() if event.HasField("draft"):
                    self._work()
                    keys = keys_of(event.draft)
                    session.tell_verdicts([Verdict(path=path, version=v) for path, v in keys])
                case Call():
                    self._answer(session, event)

    def look_up(self, session, batch):
        """Raises StorageError if a stream's records cannot be read."""
        self._records = numbers = self._plan.batch_records(batch)
        if self._reader:
            self._records = np.array(self._reader.read(numbers).pick(range(numbers.size)), np.int64)
        return self._look_up(session, self._records)

    def gradients(self, batch, rows):
        """The arguments of the session's `push`."""
        plan, records = self._plan, self._records
        share = 1.0
        if plan.sync:  # undo the step's weighted mean
            first = plan.place(plan.step_of(batch))[1] * plan.width * plan.batch_size
            share = min(plan.width * plan.batch_size, plan.epoch_records - first) / records.size
        looked_up = sum(each.values.sum() for each in rows)
        self._gradients[:COPIES] = 0
        self._gradients[:COPIES, records] = share
        self._gradients[COPIES:] = np.cos(self._weights.sum(0) + records.sum() + looked_up)
        present = bytes([1] * 2 * COPIES)
        stop = self._stop == "push" and plan.step_of(batch) + 1 == hooks.STOP_STEP
        push = Push(
            **batch._asdict(), records=records.size, present=present, stop=stop, clip=self._clip
        )
        return push, [table.gradient(each, share, self._weights) for each in rows]

    def _look_up(self, session, records):
        """The rows for each table: there are two or none."""
        rows = (
            [table.rows_for(records), table.bounded_rows_for(records)] if self._spec.tables else []
        )
        if rows:
            session.look_up(rows)
        return rows

    def _answer(self, session, call):
        self._work()
        try:
            rows = self._look_up(session, np.arange(self._size))
        except ShoalError:  # the shards were lost, and the call is made again
            return
        rows_right = True
        if not call.HasField("task"):
            counts = self._counts_of(self._plan, call.ledger)
            assert np.abs(self._weights[:COPIES] - counts).max() < 1e-3, "P1: a hook's weights"
            rows_right = all(table.holds(each.ids, each.values, counts) for each in rows[:1])
        seen = hooks.Seen(self._weights, b"".join(r.values.tobytes() for r in rows), rows_right)
        session.answer(call, hooks.answer(call, self._hooks, seen, self._stop == "hook"))
