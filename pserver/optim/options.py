"""The optimizers' options, as the kernels read them."""

from collections.abc import Sequence

import numpy as np

from shoal.proto import job_pb2
from shoal.update_rules.registry import OPTION_COLUMNS, pack_options
from shoal.update_rules.rule import Options


class PackedOptions:
    def __init__(self, groups: Sequence[job_pb2.Group]) -> None:
        self._fixed = self._packed = pack_options(groups)
        self._options = _unpack(self._fixed)

    def fits(self, packed: bytes) -> bool:
        if packed == self._packed:
            return True
        return len(packed) == len(self._fixed) and bool(np.isfinite(np.frombuffer(packed)).all())

    def of(self, packed: bytes) -> Options:
        """Those that a push carries, or else the spec's."""
        if (packed := packed or self._fixed) != self._packed:
            self._packed, self._options = packed, _unpack(packed)
        return self._options


def _unpack(packed: bytes) -> Options:
    return np.frombuffer(packed, "<f8").reshape(-1, OPTION_COLUMNS).copy()
