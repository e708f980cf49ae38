"""Reads torch optimizers, which the shards then run."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from shoal.cluster.spec import RULES
from shoal.errors import ShoalError
from shoal.proto import job_pb2

# AdamW comes first: it is a subclass of Adam.
_SUPPORTED = ("AdamW", "Adam", "SGD", "Adagrad", "RMSprop")
# These choose among torch's implementations of the same update.
_SAME_MATHS = ("foreach", "fused", "capturable")


class Optimizers:
    def __init__(self, given: Optimizer | Sequence[Optimizer]) -> None:
        self._all = list(given) if isinstance(given, Sequence) else [given]
        if not self._all:
            raise ShoalError("The list of optimizers is empty. Pass at least one.")
        self.groups: list[job_pb2.Group] = []
        self._homes: dict[int, tuple[int, Optimizer]] = {}  # by id of parameter
        for optimizer in self._all:
            kind = _kind(optimizer)
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    if id(parameter) in self._homes:
                        raise ShoalError(
                            f"A parameter of shape {list(parameter.shape)} is given to optimizers "
                            "twice. Give each parameter to one group of one optimizer."
                        )
                    self._homes[id(parameter)] = len(self.groups), optimizer
                self.groups.append(_describe(kind, group, optimizer.defaults))
        self._watched = self._settings()

    def parameters(self) -> Iterator[torch.Tensor]:
        for optimizer in self._all:
            for group in optimizer.param_groups:
                yield from group["params"]

    def group_of(self, parameter: torch.Tensor) -> int | None:
        return self._homes[id(parameter)][0] if id(parameter) in self._homes else None

    def state_of(self, parameter: torch.Tensor) -> tuple[int, dict[str, torch.Tensor]]:
        """The steps that the optimizer has already taken, and the state that it holds."""
        optimizer = self._homes[id(parameter)][1]
        state = {k: v for k, v in optimizer.state.get(parameter, {}).items() if v is not None}
        # SGD counts no steps, but treats its first one differently.
        steps = int(state.pop("step", 1 if state else 0))
        if "initial_accumulator_value" in optimizer.defaults and "sum" not in state:
            start = optimizer.defaults["initial_accumulator_value"]
            state["sum"] = torch.full_like(parameter, start)
        return steps, state

    def set_state(
        self, parameter: torch.Tensor, steps: int, state: dict[str, torch.Tensor]
    ) -> None:
        group, optimizer = self._homes[id(parameter)]
        if steps and state:
            counts = self.groups[group].optimizer != "SGD"
            optimizer.state[parameter] = state | (
                {"step": torch.tensor(float(steps))} if counts else {}
            )

    def check_unchanged(self) -> None:
        now = self._settings()
        if now != self._watched:
            pairs = zip(now, self._watched, strict=False)
            names = sorted({key for new, old in pairs for key in old if new.get(key) != old[key]})
            raise ShoalError(
                f"The optimizer's param_groups changed during the job ({', '.join(names) or 'groups'})"
                ", which the shards would not follow. Remove the change, or any scheduler.step()."
            )

    @contextmanager
    def guarded(self) -> Iterator[None]:
        def refuse(*_: object) -> None:
            raise ShoalError(
                "optimizer.step() was called during a job, but the shards run the optimizer. "
                "Replace it with trainer.step()."
            )

        def scheduler_step(scheduler: LRScheduler, *args: Any, **keywords: Any) -> None:
            if any(scheduler.optimizer is optimizer for optimizer in self._all):
                raise ShoalError(
                    "scheduler.step() was called during a job, but the shards keep the rate that "
                    "the job started with. Remove it."
                )
            stock_step(scheduler, *args, **keywords)

        # Schedulers have no hooks. One with a step() of its own shows when it changes a rate.
        stock_step = LRScheduler.step
        handles = [optimizer.register_step_pre_hook(refuse) for optimizer in self._all]
        LRScheduler.step = scheduler_step  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            LRScheduler.step = stock_step  # type: ignore[method-assign]
            for handle in handles:
                handle.remove()

    def _settings(self) -> list[dict[str, Any]]:
        return [
            {"params": len(group["params"]), "lr": float(group["lr"])}
            | {key: group[key] for key in optimizer.defaults if key != "lr"}
            for optimizer in self._all
            for group in optimizer.param_groups
        ]


def _kind(optimizer: object) -> str:
    name = type(optimizer).__name__
    remedy = f"Use one of torch.optim's {', '.join(sorted(_SUPPORTED))}."
    for kind in _SUPPORTED:
        stock = getattr(torch.optim, kind)
        if not isinstance(optimizer, stock):
            continue
        # torch and its schedulers wrap `step`, on the class and on the instance.
        step = inspect.unwrap(vars(optimizer).get("step", type(optimizer).step))
        if step is not inspect.unwrap(stock.step):
            raise ShoalError(f"{name} has its own step(), which the shards cannot run. {remedy}")
        if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
            raise ShoalError(f"{name} has step hooks, which the shards cannot run. Remove them.")
        return kind
    raise ShoalError(f"The shards cannot run the optimizer {name}. {remedy}")


def _describe(kind: str, group: dict[str, Any], defaults: dict[str, Any]) -> job_pb2.Group:
    # Other keys of a group are the user's own labels, which torch ignores too.
    options = {key: group[key] for key in defaults if key not in _SAME_MATHS}
    if "betas" in options:
        options["beta1"], options["beta2"] = options.pop("betas")
        options.setdefault("decoupled_weight_decay", kind == "AdamW")
    rule = "Adam" if kind == "AdamW" else kind
    for key, value in options.items():
        if key not in RULES[rule].options and value:
            raise ShoalError(
                f"The shards cannot honour {kind}'s option {key}={value!r}. Leave it out."
            )
    return job_pb2.Group(
        optimizer=rule, options={k: float(options[k]) for k in RULES[rule].options}
    )
