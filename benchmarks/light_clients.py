"""A process of many stand-ins for trainers. Each speaks the whole protocol, and sleeps for a batch.

They start together when the file `go` appears. Each applied batch adds a line to the trace: the
client, when its grant came, and the job's step.
"""

import argparse
import os
import threading
import time
import traceback
from pathlib import Path

import numpy as np

from shoal.checkpoint.parts import WEIGHT, Run, write_part
from shoal.cluster.view import TRAINER
from shoal.data.formats.registry import DATA_LOADER
from shoal.data.plan import BatchId
from shoal.lane.headers import Push
from shoal.process import logs
from shoal.process.settings import Settings
from shoal.proto import job_pb2, master_pb2
from shoal.trainer.client.events import Connected
from shoal.trainer.client.handle import JobHandle
from shoal.trainer.client.session import Session

SIZE = 16
SGD = {"lr": 1, "weight_decay": 0, "maximize": 1, "momentum": 0, "dampening": 0, "nesterov": 0}


def make_spec(records, batch_size):
    return job_pb2.Spec(
        data=job_pb2.Data(format=DATA_LOADER, length=records, batch_size=batch_size, shuffle=True),
        tensors=[job_pb2.Tensor(name="count", shape=[SIZE], dtype="float32", group=0)],
        groups=[job_pb2.Group(optimizer="SGD", options=SGD)],
    )


def write_initial(folder):
    """The weights count the job's steps."""
    part = write_part(folder, 0, [Run("count", WEIGHT, 0, np.zeros(SIZE, np.float32))])
    return job_pb2.Manifest(parts=[part])


def run_client(number, settings, args, trace):
    handle = JobHandle(settings)
    membership = handle.membership
    # A real trainer too registers well before it joins: its script's imports come between.
    membership.wait_for(lambda: len(membership.view.staying(TRAINER)) >= args.clients)
    spec = make_spec(args.records, args.batch_size)
    join = master_pb2.JoinRequest(spec=spec, limits=master_pb2.Limits(max_epochs=1000))
    session = Session(handle, join, write_initial)
    for event in session.events():
        match event:
            case Connected():
                weights, gradients = np.frombuffer(event.memory, np.float32).reshape(2, -1)
            case master_pb2.NextReply():
                granted_at = time.monotonic()
            case BatchId():
                time.sleep(args.batch_seconds)
                gradients[:SIZE] = 1
                if update := session.push(Push(*event, args.batch_size, b"\1")):
                    assert weights[0] == update.step, "the weights are not those of the step"
                    os.write(trace, f"{number} {granted_at} {update.step}\n".encode())
    raise AssertionError(f"the job ended: {session.end.reason}")


def die(failure):
    traceback.print_exception(failure.exc_value)
    os._exit(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace")
    parser.add_argument("numbers", type=int, nargs="+")
    parser.add_argument("--clients", type=int, required=True, help="in all processes")
    parser.add_argument("--records", type=int, required=True)
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--batch-seconds", type=float, required=True)
    args, settings = parser.parse_args(), Settings.load()
    logs.configure(TRAINER, settings)
    threading.excepthook = die
    trace = os.open(args.trace, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    while not Path(args.trace).with_name("go").exists():
        time.sleep(0.01)
    clients = [
        threading.Thread(target=run_client, args=(number, settings, args, trace))
        for number in args.numbers
    ]
    for client in clients:
        client.start()
    for client in clients:
        client.join()


if __name__ == "__main__":
    main()
