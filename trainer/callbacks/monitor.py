"""A metric that a callback watches, and which way is better."""

from shoal.errors import ShoalError


def sign_of(monitor: object, mode: object) -> int:
    """What to multiply the metric by, so that lower is better."""
    if not isinstance(monitor, str) or not monitor:
        raise ShoalError(f"monitor must be a metric's name, such as 'val_loss', not {monitor!r}.")
    if mode not in ("min", "max"):
        raise ShoalError(f"mode must be 'min' or 'max', not {mode!r}.")
    return 1 if mode == "min" else -1
