"""`worker.py FOLDER TASKS` runs each task in a fork, and prints how each ended.

So torch is imported once, and a task may fail or be killed without harm to the others.
"""

import json
import multiprocessing.connection
import os
import pkgutil
import signal
import sys
from pathlib import Path

import torch._dynamo  # noqa: F401 (or each task's first optimizer would import it)

import shoal

AT_ONCE = 2
MOST_SECONDS = 240


def perform(folder, name, function, arguments):
    os.setsid()  # the job's roles share this group, and nothing else does
    signal.alarm(MOST_SECONDS)
    with (folder / f"{name}.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    (folder / f"{name}.json").write_text(json.dumps(function(**arguments)))


def main(folder, tasks):
    for name in shoal.__all__:
        getattr(shoal, name)  # they are imported on first use
    forks = {}
    for name, (function, arguments) in tasks.items():
        if len(running := [fork.sentinel for fork in forks.values() if fork.is_alive()]) >= AT_ONCE:
            multiprocessing.connection.wait(running)
        forks[name] = multiprocessing.get_context("fork").Process(
            target=perform, args=(folder, name, pkgutil.resolve_name(function), arguments)
        )
        forks[name].start()
    for fork in forks.values():
        fork.join()
    print(json.dumps({name: fork.exitcode for name, fork in forks.items()}))


main(Path(sys.argv[1]), json.loads(sys.argv[2]))
