"""What processes and links use: memory at its peak, and counters over spans chosen afterwards."""

import threading
import time
from pathlib import Path

import numpy as np

_EVERY_SECONDS = 0.05


def peak_bytes(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


class Counters:
    """Within `with`, a thread keeps calling `read`, which returns growing numbers by name."""

    def __init__(self, read):
        self._read, self._samples, self._done = read, [], threading.Event()
        self._thread = threading.Thread(target=self._keep_reading, daemon=True)

    def __enter__(self):
        self._sample()
        self._thread.start()
        return self

    def __exit__(self, kind, *_):
        self._done.set()
        self._thread.join()
        if not kind:
            self._sample()

    def growth(self, name, start, stop):
        """Between two times of `time.monotonic`."""
        times = [when for when, _ in self._samples]
        assert times[0] <= start < stop <= times[-1], f"{name} was not being read at that time"
        first, last = np.interp([start, stop], times, [read[name] for _, read in self._samples])
        return last - first

    def _sample(self):
        self._samples.append((time.monotonic(), self._read()))

    def _keep_reading(self):
        while not self._done.wait(_EVERY_SECONDS):
            self._sample()
