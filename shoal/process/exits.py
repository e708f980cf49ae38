"""How a role's process ends."""

import logging
import signal
import threading

from shoal.cluster.membership import Membership
from shoal.proto.job_pb2 import Job

log = logging.getLogger("shoal")

FINISHED = 0
FAILED = 1  # the job failed, or a trainer's own loop raised
REFUSED = 2  # bad input: starting the process again would not help
CRASHED = 70  # a master or shard did, and another may take its place
INTERRUPTED = 128 + signal.SIGINT
LEFT = 128 + signal.SIGTERM

# A leaving master or shard waits this long for its checkpoint. Kubernetes allows 30 s by default.
GRACE_SECONDS = 25.0


def leave_on_signal(membership: Membership) -> None:
    """The first SIGTERM or Ctrl-C asks the process to leave in order. A second Ctrl-C ends it."""

    def handle(number: int, _: object) -> None:
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        # A handler runs between any two lines of the main thread, so it must not touch its locks.
        threading.Thread(target=membership.announce_leaving, daemon=True).start()

    signal.signal(signal.SIGTERM, handle)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, handle)


def exit_code(membership: Membership) -> int:
    job = membership.view.job
    if not membership.over:
        log.info("leaves the job")
        return LEFT
    earlier = " before this process started" if membership.found_ended else ""
    again = ". To go on with it, start all its roles together" if earlier else ""
    if job.state == Job.FINISHED:
        log.info("the job finished at step %d%s%s", job.step, earlier, again)
        return FINISHED
    log.error("the job failed%s: %s", earlier, job.reason.partition("\n")[0])
    return FAILED
