"""A workload as a Shoal script that notes when each step is applied. It runs until it is stopped."""

import json
import sys
import time

from benchmarks import workloads as w
from benchmarks.job import build

workload, mode, trace, *more = sys.argv[1:]  # then any NAME=JSON, for the Trainer
options = {name: json.loads(value) for name, value in (option.split("=") for option in more)}
trainer, data = build(workload, sync=mode == "sync", **options)
with open(trace, "a", buffering=1) as file:
    for inputs, targets in trainer.batches(data, max_epochs=1000):
        before = trainer.global_step
        w.LOSS[workload](trainer.model(inputs), targets).backward()
        trainer.step()
        if trainer.global_step > before:
            file.write(f"{time.monotonic()} {trainer.global_step}\n")
