"""A model in numpy whose weights show every mistake.

Each shard holds a tensor that counts how often each record was applied, and one that Adam moves by a
gradient which depends on all the weights.
"""

import numpy as np

from shoal.checkpoint.parts import WEIGHT, Run, write_part
from shoal.data.formats.registry import DATA_LOADER
from shoal.data.plan import BatchId
from shoal.lane.headers import Push
from shoal.proto import job_pb2
from shoal.tensors.blocks import Layout
from tests.simulation import hooks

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
    """How often each record has been applied, according to a ledger."""
    counts = np.full(records, ledger.epoch)
    for task in range(plan.tasks):
        batches = plan.size(task) if task < ledger.watermark else ledger.open.get(task, 0)
        counts[plan.task_records(ledger.epoch, task)[: batches * plan.batch_size]] += 1
    return counts


class Model:
    def __init__(self, spec, stop=None, work=lambda: None):
        """`stop` is who ends the job early, "hook" or "push". `work` takes the time of a call."""
        self._spec, self._layout = spec, Layout(spec.tensors)
        self._stop, self._work = stop, work

    def write_initial(self, folder):
        zeros = np.zeros(self._spec.data.length, np.float32)
        return write_part(folder, 0, [Run(t.name, WEIGHT, 0, zeros) for t in self._spec.tensors])

    def on_plan(self, plan, joined, job_dir):
        self._plan = plan

    def on_memory(self, memory, lent):
        rows = np.frombuffer(memory, np.float32).reshape(2, 2 * COPIES, -1)
        self._weights, self._gradients = rows[:, :, : self._spec.data.length]

    def on_weights(self, replies):
        pass

    def on_reply(self, reply):
        if reply.HasField("hooks"):
            self._hooks = reply.hooks

    def on_call(self, call):
        self._work()
        if not call.HasField("task"):
            counts = expected_counts(self._plan, call.ledger, self._spec.data.length)
            assert np.abs(self._weights[:COPIES] - counts).max() < 1e-3, "P1: a hook's weights"
        return hooks.answer(call, self._hooks, self._weights, self._stop == "hook")

    def push(self, batch: BatchId):
        plan = self._plan
        records = plan.batch_records(batch)
        share = 1.0
        if plan.sync:  # undo the step's weighted mean
            first = plan.step_of(batch) % plan.epoch_steps * plan.width * plan.batch_size
            share = min(plan.width * plan.batch_size, plan.epoch_records - first) / records.size
        self._gradients[:COPIES] = 0
        self._gradients[:COPIES, records] = share
        self._gradients[COPIES:] = np.cos(self._weights.sum(0) + records.sum())
        present = bytes([1] * 2 * COPIES)
        stop = self._stop == "push" and plan.step_of(batch) + 1 == hooks.STOP_STEP
        return Push(**batch._asdict(), records=records.size, present=present, stop=stop)
