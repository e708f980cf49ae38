"""Job hooks and a validation whose state shows a hook that ran twice, never, or on moving weights."""

import json
import zlib

from shoal.job.agenda import kept_name
from shoal.proto import job_pb2, master_pb2

EVERY, TASKS = 5, 3
STOP_STEP = 9  # where a job that stops itself asks for that
AGENDA = master_pb2.Agenda(every_n_steps=[EVERY], val_every_n_epochs=1)


def answer(call, state, weights, stop):
    """`stop` is whether the hook of STOP_STEP's epoch ends the job."""
    crc = zlib.crc32(weights.tobytes())
    if call.HasField("task"):
        return master_pb2.Answer(result=f"{call.task} {crc}".encode())
    if call.hook == job_pb2.VALIDATION_END:
        expected = [f"{task} {crc}".encode() for task in range(TASKS)]
        assert list(call.results) == expected, "P1: validation mixed weights or tasks"
    hooks = job_pb2.Hooks()
    hooks.CopyFrom(state)
    del hooks.keep[:], hooks.drop[:]
    hooks.validation_tasks = TASKS
    hooks.callbacks = json.dumps([*history(state), [call.hook, call.step, crc]])
    if call.hook == job_pb2.STEP_END:
        hooks.keep.append(kept_name("kept", call.step))
        hooks.drop.append(kept_name("kept", max(0, call.step - 2 * EVERY)))
    stop = stop and call.hook == job_pb2.TRAIN_EPOCH_END and call.step >= STOP_STEP
    return master_pb2.Answer(hooks=hooks, stop=stop)


def history(state):
    return json.loads(state.callbacks or "[]")


def expected_hooks(steps, epoch_steps):
    """As one plain process would run them."""
    hooks = [(job_pb2.FIT_START, 0)]
    for step in range(1, steps + 1):
        if (step - 1) % epoch_steps == 0:
            hooks.append((job_pb2.TRAIN_EPOCH_START, step - 1))
        if step % EVERY == 0:
            hooks.append((job_pb2.STEP_END, step))
        if step % epoch_steps == 0 or step == steps:
            ending = (job_pb2.VALIDATION_START, job_pb2.VALIDATION_END, job_pb2.TRAIN_EPOCH_END)
            hooks += [(hook, step) for hook in ending]
    return [*hooks, (job_pb2.FIT_END, steps)]


def expected_kept(steps):
    return {kept_name("kept", step) for step in range(EVERY, steps + 1, EVERY)[-2:]}
