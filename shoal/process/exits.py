"""How a role's process ends."""

import signal

FINISHED = 0
FAILED = 1  # the job failed, or a trainer's own loop raised
REFUSED = 2  # bad input: starting the process again would not help
CRASHED = 70  # the trouble is this process's own, and another may take its place
INTERRUPTED = 128 + signal.SIGINT
LEFT = 128 + signal.SIGTERM
