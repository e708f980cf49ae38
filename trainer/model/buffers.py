"""How a step merges what its batches have done to each of the model's buffers."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

import torch

from shoal.errors import ShoalError
from shoal.lane.headers import Merge
from shoal.process.logs import log
from shoal.tensors.blocks import CARRIERS
from shoal.trainer.failures import NonFiniteError
from shoal.trainer.model.tensors import Place, comes_from

_BY_NAME = {rule.name.lower(): rule for rule in (Merge.MEAN, Merge.INCREASE, Merge.LAST)}
_OF_NORMS = {
    "running_mean": Merge.MEAN,
    "running_var": Merge.MEAN,
    "num_batches_tracked": Merge.INCREASE,
}


def check_buffer_merge(given: Mapping[str, str] | None) -> dict[str, Merge]:
    rules = {} if given is None else given
    if not isinstance(rules, Mapping) or not all(
        isinstance(pattern, str) and isinstance(rule, str) and rule in _BY_NAME
        for pattern, rule in rules.items()
    ):
        raise ShoalError(
            "buffer_merge must map patterns of buffers' names to 'mean', 'increase' or 'last', "
            f"as in {{'queue*': 'last'}}, not {given!r}."
        )
    return {pattern: _BY_NAME[rule] for pattern, rule in rules.items()}


class Buffers:
    def __init__(
        self, places: Sequence[Place], given: Mapping[str, Merge], *, merged: bool
    ) -> None:
        """They are `merged` if a step has several batches."""
        own = [place for place in places if not place.described.state_of]
        for pattern in given:
            if not any(_matches(place, pattern) for place in own):
                names = ", ".join(repr(place.described.name) for place in own[:5]) or "none"
                raise ShoalError(
                    f"buffer_merge has {pattern!r}, which matches no buffer in the model's "
                    f"state_dict. Name one of those, such as: {names}."
                )
        known = {place.described.name: place.merge or _rule_for(place, given) for place in places}
        self._rules = {p.described.name: known[p.described.name] or _guess(p) for p in places}
        self._guessed = {name for name, rule in known.items() if merged and not rule}

    def collect(self, place: Place, before: torch.Tensor, out: torch.Tensor) -> int:
        """Put the batch's change in `out` and return its Merge, or 0 if there is none."""
        buffer, name = place.get().detach().cpu(), place.described.name
        if buffer.shape != before.shape or buffer.dtype != before.dtype:
            raise ShoalError(
                f"The buffer {name!r} changed its shape or dtype during the job. If it is only a "
                "cache, register it with persistent=False."
            )
        if torch.equal(buffer, before):
            return 0
        check_finite(place, before)
        rule = self._rules[name]
        if name in self._guessed:
            self._guessed.clear()
            log.warning(
                "batches change the buffer %r, and each step merges them by the rule %r, which may "
                "not suit a flag or a queue; choose one for each such buffer, as in buffer_merge=%r",
                *(name, rule.name.lower(), {name: "last"}),
            )
        out.copy_(buffer - before if rule == Merge.INCREASE else buffer)
        return rule


def check_finite(place: Place, before: torch.Tensor) -> None:
    """Where it was so before."""
    comparable = (buffer := place.get()).is_floating_point() and buffer.shape == before.shape
    if comparable and (before.isfinite() & ~buffer.isfinite().to(before.device)).any():
        raise NonFiniteError(f"the buffer {place.described.name!r} is not finite")


def _matches(place: Place, pattern: str) -> bool:
    return any(fnmatchcase(n, pattern) for n in (place.described.name, *place.described.aliases))


def _rule_for(place: Place, given: Mapping[str, Merge]) -> Merge | None:
    """The user's first match, or else the one that suits a module of torch's."""
    module, attribute, dtype = place.module, place.attribute, place.described.dtype
    rule = next((rule for pattern, rule in given.items() if _matches(place, pattern)), None)
    if _only_last(place) and rule not in (None, Merge.LAST):
        raise ShoalError(
            f"The buffer {place.described.name!r} has dtype {dtype}, which the shards can only "
            "merge by 'last'. Give it that in buffer_merge, or make it float32."
        )
    if rule:
        return rule
    if attribute in _OF_NORMS and comes_from(module, "torch.nn.modules.batchnorm"):
        return Merge.LAST if _only_last(place) else _OF_NORMS[attribute]
    # An observer's range fits its own scale, and a spectral norm's vectors have length 1.
    spectral = attribute.endswith(("_u", "_v")) and hasattr(module, f"{attribute[:-2]}_orig")
    whole = spectral or comes_from(module, "torch.ao.", "torch.nn.utils.parametrizations")
    return Merge.LAST if whole else None


def _only_last(place: Place) -> bool:
    return place.described.dtype in ("bool", *CARRIERS)


def _guess(place: Place) -> Merge:
    if _only_last(place):
        return Merge.LAST
    return Merge.MEAN if place.get().is_floating_point() else Merge.INCREASE
