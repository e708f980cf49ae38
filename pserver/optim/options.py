"""The optimizers' options, as a step uses them."""

from collections.abc import Sequence

from shoal.proto import job_pb2
from shoal.update_rules.registry import StepOptions, pack_options, unpack_options


class PackedOptions:
    """Most pushes carry the same as the last."""

    def __init__(self, groups: Sequence[job_pb2.Group]) -> None:
        self._groups = groups
        self._first = self._packed = pack_options(groups)
        self._options = unpack_options(self._first, groups)

    def fits(self, packed: bytes) -> bool:
        try:
            self.of(packed)
        except ValueError:
            return False
        return True

    def of(self, packed: bytes) -> StepOptions:
        """Those that a push carries, or else the spec's."""
        if (packed := packed or self._first) != self._packed:
            self._options, self._packed = unpack_options(packed, self._groups), packed
        return self._options
