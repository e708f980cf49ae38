"""Where a script stands still until its test lets it go on. See Job.wait_gate."""

import os
import time


def wait_at(folder, gate):
    if not (folder / f"open-{gate}").exists():
        (folder / f"at-{gate}.{os.getpid()}").touch()
        while not (folder / f"open-{gate}").exists():
            time.sleep(0.01)
