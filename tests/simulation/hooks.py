"""Job hooks and a validation whose state shows a hook that ran twice, never, or on moving weights."""

import json
import zlib
from typing import NamedTuple

import numpy as np

from shoal.job.agenda import kept_name
from shoal.proto import job_pb2, master_pb2

EVERY, TASKS = 5, 3
STOP_STEP = 9  # where a job that stops itself asks for that
AGENDA = master_pb2.Agenda(every_n_steps=[EVERY], val_every_n_epochs=1)


class Seen(NamedTuple):
    weights: np.ndarray
    rows: bytes
    rows_right: bool


def answer(call, state, seen, stop):
    """`stop` is whether the hook of STOP_STEP's epoch ends the job.

    A trainer that was given up for dead may look up later rows, and its answer must then be ignored.
    So wrong rows go into the history, which fails the check only if the job has taken it.
    """
    crc, rows_crc = zlib.crc32(seen.weights.tobytes()), zlib.crc32(seen.rows)
    if call.HasField("task"):
        return master_pb2.Answer(result=json.dumps([call.task, crc, rows_crc]).encode())
    results = [json.loads(result) for result in call.results]
    if call.hook == job_pb2.VALIDATION_END:
        expected = [[task, crc] for task in range(TASKS)]
        assert [each[:2] for each in results] == expected, "P1: validation mixed weights or tasks"
    rows_right = seen.rows_right and all(each[2] == rows_crc for each in results)
    hooks = job_pb2.Hooks()
    hooks.CopyFrom(state)
    del hooks.keep[:], hooks.drop[:]
    hooks.validation_tasks = TASKS
    hooks.callbacks = json.dumps(
        [*history(state), [call.hook, call.step, crc, rows_crc, rows_right]]
    )
    if call.hook == job_pb2.STEP_END:
        hooks.keep.append(kept_name("kept", call.step))
        hooks.drop.append(kept_name("kept", max(0, call.step - 2 * EVERY)))
    stop = stop and call.hook == job_pb2.TRAIN_EPOCH_END and call.step >= STOP_STEP
    return master_pb2.Answer(hooks=hooks, stop=stop)


def history(state):
    return json.loads(state.callbacks or "[]")


def with_wrong_rows(state):
    return [(hook, step) for hook, step, *_, rows_right in history(state) if not rows_right]


def expected_hooks(steps, epoch_ends):
    """As one plain process would run them."""
    hooks = [(job_pb2.FIT_START, 0)]
    for step in range(1, steps + 1):
        if step == 1 or step - 1 in epoch_ends:
            hooks.append((job_pb2.TRAIN_EPOCH_START, step - 1))
        if step % EVERY == 0:
            hooks.append((job_pb2.STEP_END, step))
        if step in epoch_ends or step == steps:
            ending = (job_pb2.VALIDATION_START, job_pb2.VALIDATION_END, job_pb2.TRAIN_EPOCH_END)
            hooks += [(hook, step) for hook in ending]
    return [*hooks, (job_pb2.FIT_END, steps)]


def expected_kept(steps):
    return {kept_name("kept", step) for step in range(EVERY, steps + 1, EVERY)[-2:]}
