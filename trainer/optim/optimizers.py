"""Reads torch optimizers, which the shards then run."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from numpy.typing import NDArray
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from shoal import optim
from shoal.errors import ShoalError
from shoal.proto import job_pb2
from shoal.trainer.arrays import as_array
from shoal.trainer.optim.classes import (
    SAME_MATHS,
    describe_class,
    is_stock,
    number_of,
    refuse_closure,
    try_step,
)
from shoal.trainer.private_apis import has_step_hooks
from shoal.update_rules.allowed import offer
from shoal.update_rules.registry import (
    CLASS_STATE,
    RULES,
    group_state,
    is_class,
    option_names,
    pack_options,
    rule_of,
)
from shoal.update_rules.torch_class import keeping_to_its_state, pack_state, unpack_state

# By the names of their classes. Variants come first, since AdamW is a subclass of Adam.
_RULES = {variant: rule for rule in RULES.values() for variant in rule.variants} | RULES


class Optimizers:
    def __init__(self, given: Optimizer | Sequence[Optimizer]) -> None:
        self.all = list(given) if isinstance(given, Sequence) else [given]
        if not self.all:
            raise ShoalError("The list of optimizers is empty. Pass at least one.")
        self._kernels = [_kernel(optimizer) for optimizer in self.all]
        self._fused: list[bool] = []  # by group
        self._homes: dict[int, tuple[int, Optimizer]] = {}  # by id of parameter
        groups = ((group, optimizer) for optimizer in self.all for group in optimizer.param_groups)
        for number, (group, optimizer) in enumerate(groups):
            self._fused.append(bool(group.get("fused") or group.get("capturable")))
            for parameter in group["params"]:
                if id(parameter) in self._homes:
                    raise ShoalError(
                        f"A parameter of shape {list(parameter.shape)} is given to optimizers "
                        "twice. Give each parameter to one group of one optimizer."
                    )
                self._homes[id(parameter)] = number, optimizer
        self._units = self._find_units()
        self._rescheduling = self._stepping = False
        self.describe()

    def describe(self) -> None:
        """Take the options as they are now for the spec's."""
        self.groups = self._described()
        self._watched = self._settings()

    def packed(self) -> bytes:
        """The options as they are now, for a push."""
        groups = self._described()
        for now, first in zip(groups, self.groups, strict=True):
            if extra := set(group_state(now)) - set(group_state(first)):
                raise ShoalError(
                    f"The scheduler has turned on {first.optimizer}'s {min(extra)}, which the job "
                    "began without. Start with that option above 0."
                )
        return pack_options(groups)

    def at_rest(self) -> bool:
        return all(group.get("lr") == 0 for each in self.all for group in each.param_groups)

    def includes(self, optimizer: object) -> bool:
        return any(optimizer is ours for ours in self.all)

    def parameters(self) -> Iterator[torch.Tensor]:
        for optimizer in self.all:
            for group in optimizer.param_groups:
                yield from group["params"]

    def group_of(self, parameter: torch.Tensor) -> int | None:
        return self._homes[id(parameter)][0] if id(parameter) in self._homes else None

    def unit_of(self, parameter: torch.Tensor) -> int:
        """Above 0 for a tensor that one shard must hold whole, with all others of that number."""
        return self._units.get(id(parameter), 0)

    def try_classes(self) -> None:
        for optimizer in self._classes():
            groups = [
                (
                    describe_class(optimizer, g, 0),
                    [p for p in g["params"] if p.dtype == torch.float32],
                )
                for g in optimizer.param_groups
            ]
            try_step(type(optimizer), groups)

    def offer_classes(self, descriptor: int) -> None:
        """To the shards of the same launcher."""
        for optimizer in self._classes():
            if not is_stock(optimizer):
                offer(descriptor, type(optimizer))

    def owner_of(self, parameter: torch.Tensor) -> Optimizer | None:
        return self._homes[id(parameter)][1] if id(parameter) in self._homes else None

    def state_of(self, parameter: torch.Tensor) -> tuple[int, dict[str, NDArray[Any]]]:
        """The steps that the optimizer has already taken, and the state that it holds."""
        group, optimizer = self._homes[id(parameter)]
        if is_class(self.groups[group]):
            return 0, pack_state(optimizer.state.get(parameter, {}))
        state = {k: v for k, v in optimizer.state.get(parameter, {}).items() if v is not None}
        # SGD counts no steps, but treats its first one differently.
        steps = int(state.pop("step", 1 if state else 0))
        if option := (rule := rule_of(self.groups[group])).first_state:
            for name in rule.state.keys() - state.keys():
                state[name] = torch.full_like(parameter, optimizer.defaults[option])
        if rule.row_wise:
            state = {name: _along_rows(each, parameter) for name, each in state.items()}
        return steps, {name: as_array(tensor) for name, tensor in state.items()}

    def set_state(
        self, parameter: torch.Tensor, steps: int, arrays: Mapping[str, NDArray[Any]]
    ) -> None:
        group, optimizer = self._homes[id(parameter)]
        rule = rule_of(self.groups[group])
        # Adagrad makes its state when it is created, and the others at their first step.
        if CLASS_STATE in arrays:
            state = unpack_state(arrays, parameter)
        elif arrays and (steps or rule.first_state):
            state = {name: torch.from_numpy(a).to(parameter) for name, a in arrays.items()}
            if rule.row_wise:
                state = {name: _of_each_row(each) for name, each in state.items()}
            count = steps if rule.torch_step == "int" else torch.tensor(float(steps))
            counted = {} if rule.torch_step == "absent" else {"step": count}
            state |= counted
        else:
            optimizer.state.pop(parameter, None)
            return
        fused = self._fused[group]
        optimizer.state[parameter] = {k: _beside(v, parameter, fused) for k, v in state.items()}

    def step_here(self) -> None:
        self._stepping = True
        try:
            for optimizer in self.all:
                with nullcontext() if is_stock(optimizer) else keeping_to_its_state(optimizer):
                    optimizer.step()
        finally:
            self._stepping = False

    def check_unchanged(self) -> None:
        now = self._settings()
        if now != self._watched:
            pairs = zip(now, self._watched, strict=False)
            names = sorted({key for new, old in pairs for key in old if new.get(key) != old[key]})
            raise ShoalError(
                f"The optimizer's param_groups changed during the job ({', '.join(names) or 'groups'})"
                ", which the shards would not follow. Pass scheduler= to the Trainer, and remove the "
                "change or any scheduler.step()."
            )

    @contextmanager
    def guarded(self) -> Iterator[None]:
        def refuse(*_: object) -> None:
            if not self._stepping:
                raise ShoalError(
                    "optimizer.step() was called during a job, but Shoal runs the optimizer. Replace "
                    "it with trainer.step(), which steps all of the Trainer's optimizers at once."
                )

        def scheduler_step(scheduler: LRScheduler, *args: Any, **keywords: Any) -> None:
            if not self._rescheduling and self.includes(scheduler.optimizer):
                raise ShoalError(
                    "scheduler.step() was called during a job, but the job counts the steps and "
                    "epochs. Remove the call, and pass scheduler= to the Trainer."
                )
            stock_step(scheduler, *args, **keywords)

        # Schedulers have no hooks. One with a step() of its own shows when it changes a rate.
        stock_step = LRScheduler.step
        handles = [optimizer.register_step_pre_hook(refuse) for optimizer in self.all]
        LRScheduler.step = scheduler_step  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            LRScheduler.step = stock_step  # type: ignore[method-assign]
            for handle in handles:
                handle.remove()

    @contextmanager
    def rescheduling(self) -> Iterator[None]:
        """Lets the Trainer's own schedulers change the options."""
        self._rescheduling = True
        try:
            yield
        finally:
            self._rescheduling = False
            self._watched = self._settings()

    def _described(self) -> list[job_pb2.Group]:
        return [
            _describe(kind, group, optimizer.defaults)
            if kind
            else describe_class(optimizer, group, instance)
            for instance, (kind, optimizer) in enumerate(zip(self._kernels, self.all, strict=True))
            for group in optimizer.param_groups
        ]

    def _classes(self) -> list[Optimizer]:
        return [each for each, kind in zip(self.all, self._kernels, strict=True) if not kind]

    def _find_units(self) -> dict[int, int]:
        units: dict[int, int] = {}
        for kind, optimizer in zip(self._kernels, self.all, strict=True):
            if kind and not _RULES[kind].row_wise:
                continue
            first, apart = len(units) + 1, bool(kind) or is_stock(optimizer)
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    units[id(parameter)] = len(units) + 1 if apart else first
        return units

    def _settings(self) -> list[dict[str, Any]]:
        return [
            {"params": len(group["params"])}
            | {key: number_of(group[key]) for key in optimizer.defaults}
            for optimizer in self.all
            for group in optimizer.param_groups
        ]


def _beside(state: Any, parameter: torch.Tensor, fused: bool) -> Any:
    """A fused kernel takes the parameter's strides and device for granted."""
    if not torch.is_tensor(state):
        return state
    if state.shape == parameter.shape and not parameter.is_contiguous():
        return torch.empty_like(parameter, dtype=state.dtype).copy_(state)
    return state.to(parameter.device) if fused else state


def _along_rows(state: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    return state.view(state.shape + (1,) * (parameter.dim() - state.dim())).expand_as(parameter)


def _of_each_row(state: torch.Tensor) -> torch.Tensor:
    return state.flatten(1)[:, 0].clone() if state.dim() > 1 else state


def _kernel(optimizer: object) -> str:
    """The stock class whose update a kernel has, or "" if the shards must run its own."""
    name = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer):
        raise ShoalError(f"The optimizer must be a torch.optim.Optimizer, not {name}.")
    if has_step_hooks(optimizer):
        raise ShoalError(f"{name} has step hooks, which the shards cannot run. Remove them.")
    # torch and its schedulers wrap `step`, on the class and on the instance.
    step = inspect.unwrap(type(optimizer).step)
    if inspect.unwrap(vars(optimizer).get("step", step)) is not step:
        raise ShoalError(
            f"This {name} has been given another step() than its class has, which the shards cannot "
            "run. Define it in a subclass."
        )
    for kind in _RULES:
        stock = getattr(optim if kind in optim.__all__ else torch.optim, kind)
        if isinstance(optimizer, stock) and step is inspect.unwrap(stock.step):
            return kind
    refuse_closure(optimizer)
    return ""


def _describe(kind: str, group: dict[str, Any], defaults: dict[str, Any]) -> job_pb2.Group:
    # Other keys of a group are the user's own labels, which torch ignores too.
    options = {key: group[key] for key in defaults if key not in SAME_MATHS}
    if "betas" in options:
        options["beta1"], options["beta2"] = options.pop("betas")
    rule = _RULES[kind]
    # An older torch lacks some options, and SparseAdam has no weight_decay.
    options = dict.fromkeys(option_names(rule), 0) | dict(rule.variants.get(kind, {})) | options
    for key, value in options.items():
        if key not in option_names(rule) and value:
            raise ShoalError(
                f"The shards cannot honour {kind}'s option {key}={value!r}. Leave it out."
            )
    return job_pb2.Group(
        optimizer=rule.name, options={key: float(options[key]) for key in option_names(rule)}
    )
