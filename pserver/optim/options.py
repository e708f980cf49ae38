"""The optimizers' options, as the kernels read them."""

from collections.abc import Sequence

import numpy as np

from shoal.proto import job_pb2
from shoal.update_rules.registry import OPTION_COLUMNS, pack_options
from shoal.update_rules.rule import Options


class PackedOptions:
    def __init__(self, groups: Sequence[job_pb2.Group]) -> None:
        self._fixed = self._packed = pack_options(groups)
        self._options = np.empty((len(groups), OPTION_COLUMNS))
        self._unpack()

    def fits(self, packed: bytes) -> bool:
        if packed == self._packed:
            return True
        return len(packed) == len(self._fixed) and bool(np.isfinite(np.frombuffer(packed)).all())

    def of(self, packed: bytes) -> Options:
        """Those that a push carries, or else the spec's. Valid until the next call."""
        if (packed := packed or self._fixed) != self._packed:
            self._packed = packed
            self._unpack()
        return self._options

    def _unpack(self) -> None:
        self._options[:] = np.frombuffer(self._packed, "<f8").reshape(-1, OPTION_COLUMNS)
