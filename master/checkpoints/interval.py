"""The time between checkpoints that loses least, by Young and Daly's rule. Pure."""

import math
from collections.abc import Sequence

_CALM_SECONDS = 3600.0  # between shards' deaths, until they are seen to die more often
_LEAST_SECONDS, _LEAST_COST_SECONDS = 1.0, 0.05
_WRITING_COST = 0.5  # the share of its speed that training is taken to lose meanwhile


class Interval:
    def __init__(self, fixed: float | None, now: float) -> None:
        self._fixed, self._since = fixed, now
        self._cost = _LEAST_COST_SECONDS

    def note_cost(self, held: float, writing: float) -> None:
        """A base costs far more than a delta, so this is a running mean."""
        self._cost = max(_LEAST_COST_SECONDS, (self._cost + held + _WRITING_COST * writing) / 2)

    def seconds(self, deaths: Sequence[float], now: float) -> float:
        if self._fixed is not None:
            return self._fixed
        # The shortest mean gap among the last few, so that a bad spell shows at once.
        times = sorted([*deaths, min(self._since, *deaths)] if deaths else [], reverse=True)
        gap = min([_CALM_SECONDS, *((now - then) / n for n, then in enumerate(times) if n)])
        best = min(math.sqrt(2 * self._cost * max(0, gap)), gap / 2)
        return float(f"{max(_LEAST_SECONDS, best):.2g}")
