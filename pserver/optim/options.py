"""The optimizers' options, as a step uses them."""

from collections.abc import Sequence
from copy import copy

from shoal.proto import job_pb2
from shoal.update_rules import sgd
from shoal.update_rules.registry import (
    StepOptions,
    option_names,
    pack_options,
    rule_of,
    unpack_options,
    with_rate_share,
)
from shoal.update_rules.rule import LR

_CAREFUL_STEPS = 50  # the first ones are large and alike, so there staleness does the most harm


def as_applied(spec: job_pb2.Spec) -> job_pb2.Spec:
    """With local steps, a push has how far a round has moved each weight. The step is their mean."""
    if not spec.local_steps:
        return spec
    options, spec = dict.fromkeys(option_names(sgd.RULE), 0.0) | {"lr": 1.0}, copy(spec)
    for group in spec.groups:
        group.CopyFrom(job_pb2.Group(optimizer=sgd.RULE.name, options=options))
    return spec


def rate_share(staleness: int, step: int) -> float:
    """For a gradient that is so many steps old."""
    power = 0.5 + 0.5 * max(0.0, 1 - step / _CAREFUL_STEPS)
    return float((1 + max(0, staleness)) ** -power)


class PackedOptions:
    """Most pushes carry the same as the last."""

    def __init__(self, groups: Sequence[job_pb2.Group]) -> None:
        self._groups = groups
        self._scaled = [not rule_of(group).rate_sets_weights for group in groups]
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

    def with_share(self, packed: bytes, share: float) -> StepOptions:
        """Of each rate."""
        options = self.of(packed)
        if share == 1:
            return options
        kernels = options.kernels.copy()
        kernels[self._scaled, LR] *= share
        return StepOptions(
            kernels, {n: with_rate_share(text, share) for n, text in options.classes.items()}
        )
