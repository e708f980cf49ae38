"""A LightningModule's steps as an objective, and its hooks as a callback."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from shoal.errors import ShoalError
from shoal.trainer.hooks.callback import Callback
from shoal.trainer.lightning.facade import Facade
from shoal.trainer.lightning.methods import JOB_HOOKS, check_module, defines
from shoal.trainer.lightning.optimizers import trainer_arguments
from shoal.trainer.model.objective import Objective, checked_loss


class Steps(Objective):
    prefix = ""  # the module names its metrics itself

    def __init__(self, module: Any) -> None:
        check_module(module)
        self._module, self.facade = module, Facade(module)
        self._has_epoch_end = any(
            defines(module, f"on_{s}_epoch_end") for s in ("train", "validation")
        )
        self._numbered = {
            name: len(inspect.signature(getattr(module, name)).parameters) > 1
            for name in ("training_step", "validation_step")
        }

    def set_up(self) -> dict[str, Any]:
        """Return the Trainer's arguments."""
        module = self._module
        with self.facade.attached():
            module.prepare_data()
            module.setup("fit")
            module.configure_model()
            return trainer_arguments(module.configure_optimizers())

    def require(self, purpose: str) -> None:
        if purpose != "fit" and not defines(self._module, "validation_step"):
            raise ShoalError(f"{purpose} needs the module's validation_step. Define it.")

    def run(self, model: nn.Module, batch: Any) -> tuple[torch.Tensor | None, tuple[Any, ...]]:
        returned = self._step("training_step", "on_train_batch_start", batch)
        loss = returned.get("loss", returned) if isinstance(returned, Mapping) else returned
        return None if loss is None else checked_loss(loss), ()

    def evaluate(
        self, model: nn.Module, batch: Any
    ) -> tuple[dict[str, torch.Tensor], tuple[Any, ...]]:
        self._step("validation_step", "on_validation_batch_start", batch, "on_validation_batch_end")
        return {}, ()

    def _step(self, step: str, before: str, batch: Any, after: str = "") -> Any:
        module, number = self._module, self.facade.state().batch_number
        with self.facade.attached(), self._keeping_nothing(step):
            batch = module.on_after_batch_transfer(module.on_before_batch_transfer(batch, 0), 0)
            if getattr(module, before)(batch, number) == -1:
                raise ShoalError(f"{before} cannot end an epoch. Set self.trainer.should_stop.")
            returned = getattr(module, step)(batch, *[number] * self._numbered[step])
            if after:
                getattr(module, after)(returned, batch, number)
        return returned

    @contextmanager
    def _keeping_nothing(self, step: str) -> Iterator[None]:
        """An epoch's hook would see only the batches of its own trainer."""
        before = _gathered(self._module) if self._has_epoch_end else None
        yield
        if before is not None and (changed := _gathered(self._module).items() - before.items()):
            raise ShoalError(
                f"{step} gathers values in self.{min(changed)[0]}, but an epoch's batches run in "
                "many trainers, and its hooks in one. Use self.log, or in validation a torchmetrics "
                "metric such as CatMetric, whose states are merged."
            )


class Hooks(Callback):
    """The numbers and texts that a job hook sets on the module reach all trainers as its state."""

    def __init__(self, module: Any, facade: Facade) -> None:
        self._module, self._facade = module, facade
        self._first, self._set = _scalars(module), dict[str, Any]()
        # Only those that it has, since each costs a barrier.
        hooks: dict[str, Any] = {
            hook: partial(self._call, names)
            for hook, names in JOB_HOOKS.items()
            if any(defines(module, name) for name in names)
        }
        if defines(module, "on_train_batch_end"):
            hooks["on_train_batch_end"] = self._end_batch
        vars(self).update(hooks)
        self.wanted = bool(hooks)

    def state_dict(self) -> dict[str, Any]:
        return self._set

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        undone = {name: self._first[name] for name in self._set.keys() & self._first.keys()}
        vars(self._module).update(undone | state_dict)
        self._set = state_dict

    def _call(self, names: tuple[str, ...]) -> None:
        module, before = self._module, _scalars(self._module)
        with self._facade.attached(), ExitStack() as restore:
            for metric in self._facade.metrics.carried if "on_train_epoch_end" in names else ():
                restore.callback(setattr, metric, "compute", metric.compute)
                metric.compute = _refuse_compute
            for name in names:
                getattr(module, name)()
        self._set = self._set | dict(_scalars(module).items() - before.items())

    def _end_batch(
        self, trainer: Any, model: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        with self._facade.attached():
            self._module.on_train_batch_end(outputs, batch, batch_idx)


def _refuse_compute() -> NoReturn:
    raise ShoalError(
        "on_train_epoch_end computes a metric, which has seen only one trainer's batches. Log it in "
        "training_step, or compute it in on_validation_epoch_end."
    )


def _public(module: Any) -> dict[str, Any]:
    return {k: v for k, v in vars(module).items() if not k.startswith("_") and k != "training"}


def _scalars(module: Any) -> dict[str, Any]:
    return {k: v for k, v in _public(module).items() if isinstance(v, int | float | str | None)}


def _gathered(module: Any) -> dict[str, str]:
    return {name: _size(value) for name, value in _public(module).items()}


def _size(value: Any) -> str:
    """Of what could hold a running total, something that changes with it."""
    if isinstance(value, dict):
        return repr([_size(item) for item in value.values()])
    if isinstance(value, list | set):
        return str(len(value))
    return (
        repr(value)
        if isinstance(value, int | float) or (torch.is_tensor(value) and not value.dim())
        else ""
    )
