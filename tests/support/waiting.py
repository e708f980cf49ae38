import time


def wait_until(condition, what, timeout=90):
    """Return the condition's first true value. The time-out only turns a hang into a failure."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value
