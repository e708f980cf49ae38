"""A MasterClient that writes down what it gets. Its arguments: a folder, files, and epochs."""

import hashlib
import os
import sys
import time
from pathlib import Path

import shoal

folder, client = Path(sys.argv[1]), shoal.MasterClient()
client.set_dataset(sys.argv[2], epochs=int(sys.argv[3]))
with (folder / f"got.{os.getpid()}").open("w", buffering=1) as out:
    for record in client:
        out.write(f"{client.epoch} {hashlib.sha256(record).hexdigest()}\n")
        for gate in folder.glob("gate-*"):
            epoch = int(gate.name.removeprefix("gate-"))
            while client.epoch >= epoch and not (folder / f"open-{epoch}").exists():
                (folder / f"at-{epoch}.{os.getpid()}").touch()
                time.sleep(0.01)
assert "torch" not in sys.modules
