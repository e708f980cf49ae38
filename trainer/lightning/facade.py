"""What a LightningModule finds in `self.trainer` and `self.log`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from shoal.errors import ShoalError
from shoal.process.logs import log
from shoal.trainer.hooks.state import State
from shoal.trainer.model.metrics import Metrics, flattened
from shoal.trainer.private_apis import last_forward_value

_OF_THE_TRAINER = ("current_epoch", "global_step", "is_global_zero", "callback_metrics")
_CONSTANTS = {
    "logger": None,
    "loggers": (),
    "progress_bar_callback": None,
    "sanity_checking": False,
}


class Facade:
    trainer: Any = None  # once it has been made

    def __init__(self, module: Any) -> None:
        self._module, self._warned = module, False

    def connect(self, trainer: Any, state: Callable[[], State], metrics: Metrics) -> None:
        self.trainer, self.state, self.metrics = trainer, state, metrics

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Only for a call, so that the module can be copied, saved or given to Lightning."""
        module = self._module
        module.trainer, vars(module)["log"] = self, self._log
        try:
            yield
        finally:
            module.trainer = None
            del vars(module)["log"]

    @property
    def should_stop(self) -> bool:
        return bool(self.trainer.should_stop)

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        self.trainer.should_stop = value

    @property
    def global_rank(self) -> int:
        return int(not self.is_global_zero)

    def __getattr__(self, name: str) -> Any:
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        if name in _OF_THE_TRAINER and self.trainer:
            return getattr(self.trainer, name)
        if name.startswith("__"):
            raise AttributeError(name)
        raise ShoalError(
            f"The module uses self.trainer.{name}, which Shoal does not have at this point. In steps "
            f"and hooks it has {', '.join(_OF_THE_TRAINER)} and should_stop. Give the module any "
            "other value as an argument."
        )

    def _log(
        self,
        name: str,
        value: Any,
        *_: Any,
        reduce_fx: Any = "mean",
        batch_size: int | None = None,
        **__: Any,
    ) -> None:
        """The other arguments choose where Lightning shows a value, and how it syncs."""
        if getattr(reduce_fx, "__name__", reduce_fx) != "mean":
            raise ShoalError(
                f"Shoal logs means, and cannot honour reduce_fx for {name!r}. Remove it."
            )
        state = self.state()
        if (
            batch_size
            and not state.in_job_hook
            and batch_size != state.batch_weight
            and not self._warned
        ):
            self._warned = True
            log.warning("self.log's batch_size is not used; to weigh batches, pass batch_weight=")
        if hasattr(value, "compute"):
            self._log_metric(name, value, state)
        else:
            self.trainer.log(name, value)

    def _log_metric(self, name: str, metric: Any, state: State) -> None:
        if state.validating:
            self.metrics.note_logged(name, metric)
            return
        if (value := metric.compute() if state.in_job_hook else last_forward_value(metric)) is None:
            raise ShoalError(
                f"In training, the metric {name!r} is logged as the mean of its batches' values. "
                "Call the metric itself, and not its update()."
            )
        for key, number in flattened(name, value):
            self.trainer.log(key, number)
        metric.reset()
