"""How far a job goes. Limits are no part of the spec: a later run may raise them."""

from shoal.proto.master_pb2 import Limits


def goal(limits: Limits, epoch_steps: int) -> tuple[int, str]:
    """The job's last step, and the name of the limit that sets it."""
    ends = []
    if limits.HasField("max_epochs"):
        ends.append((limits.max_epochs * epoch_steps, "max_epochs"))
    if limits.HasField("max_steps"):
        ends.append((limits.max_steps, "max_steps"))
    return min(ends)
