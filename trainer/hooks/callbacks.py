"""Calls a job's callbacks, and keeps their state in step with the job's."""

import inspect
import json
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from shoal.errors import ShoalError, whole_number
from shoal.job.means import means_of
from shoal.proto.job_pb2 import Window
from shoal.trainer.failures import blamed
from shoal.trainer.hooks.callback import Callback
from shoal.trainer.hooks.state import State

HOOKS = [name for name, item in vars(Callback).items() if name.startswith("on_") and callable(item)]
_MOST_STATE_BYTES = 1 << 20


class Callbacks:
    def __init__(
        self,
        given: Callback | Iterable[Callback] | None,
        trainer: Any,
        models: Callback | None = None,
    ) -> None:
        """`models` calls the hooks that the model itself has. The others see what those log."""
        listed = list(given) if isinstance(given, Iterable) else [given] if given else []
        listed = [models, *listed] if models else listed
        for callback in listed:
            _check(callback)
        self.all = sorted(listed, key=lambda callback: callback.runs_last)
        self._trainer = trainer
        self._hooks = {
            name: [_Hook(c, method) for c in self.all if (method := _overridden(c, name))]
            for name in HOOKS
        }
        logs = [hook.callback.on_log_interval for hook in self._hooks["on_log"]]
        if len(logs) > 1:
            raise ShoalError("A job has one log. Pass one Logger, or one callback with on_log.")
        self.log_interval = whole_number("on_log_interval", logs[0], 1) if logs else 0
        steps = {hook.callback.on_step_end_interval for hook in self._hooks["on_step_end"]} - {0}
        self.step_intervals = sorted(
            whole_number("on_step_end_interval", each, 1) for each in steps
        )
        self._keyed = dict(zip(_keys(self.all), self.all, strict=True))
        self._initial = {key: json.loads(_as_json(c)) for key, c in self._keyed.items()}
        self._text = ""  # the job's state, as last loaded or made here

    def has(self, name: str) -> bool:
        return bool(self._hooks.get(name))

    def has_users(self, name: str) -> bool:
        return any(not hook.stock for hook in self._hooks.get(name, ()))

    def call(self, name: str, **arguments: Any) -> None:
        """Raises Failure. `arguments` are those that follow the model, in Lightning's order."""
        for hook in self._hooks[name]:
            hook(self._trainer, arguments)

    def end_step(self, step: int) -> None:
        for hook in self._hooks["on_step_end"]:
            if (interval := hook.callback.on_step_end_interval) and step % interval == 0:
                hook(self._trainer, {})

    def write_log(self, state: State, windows: Iterable[Window]) -> None:
        for window in windows:
            if window.step > state.logged:
                state.logged = window.step
                line = {"epoch": window.epoch, "step": window.step, "samples": window.records}
                rest = {"seconds": round(window.seconds, 6), "metrics": means_of(window.metrics)}
                self.call("on_log", line=line | rest)

    def keeps(self, name: str) -> bool:
        prefix, _, step = name.rpartition("-")
        with blamed("keeps_checkpoint"):
            return any(c.keeps_checkpoint(self._trainer, prefix, int(step)) for c in self.all)

    def load(self, text: str) -> None:
        states, self._text = self._initial | json.loads(text or "{}"), text
        for key, callback in self._keyed.items():
            with blamed(f"{type(callback).__name__}.load_state_dict"):
                callback.load_state_dict(json.loads(json.dumps(states[key])))

    def save(self) -> str:
        """The states of callbacks that this run does not have are carried along."""
        states = json.loads(self._text or "{}")
        for key, callback in self._keyed.items():
            with blamed(f"{type(callback).__name__}.state_dict"):
                states[key] = json.loads(_as_json(callback))
        self._text = json.dumps({key: state for key, state in states.items() if state})
        return self._text


class _Hook:
    """Gives a method as many arguments as it takes: by name if it uses ours, or else in order."""

    def __init__(self, callback: Callback, method: Callable[..., Any]) -> None:
        self.callback = callback
        self._method, self._name = method, getattr(method, "__qualname__", repr(method))
        self.stock = str(getattr(method, "__module__", "")).startswith("shoal.")
        parameters = inspect.signature(method).parameters.values()
        self._names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._takes_all = any(p.kind is p.VAR_POSITIONAL for p in parameters)

    def __call__(self, trainer: Any, arguments: dict[str, Any]) -> None:
        offered = {"trainer": trainer, "model": trainer.model} | arguments
        in_order = list(offered.values())
        chosen = [offered.get(name, at) for name, at in zip(self._names, in_order, strict=False)]
        with blamed(self._name):
            self._method(*chosen, *(in_order[len(chosen) :] if self._takes_all else ()))


def _overridden(callback: Callback, name: str) -> Callable[..., Any] | None:
    method: Callable[..., Any] = getattr(callback, name)
    return None if getattr(method, "__func__", None) is getattr(Callback, name) else method


def _check(callback: object) -> None:
    if not isinstance(callback, Callback):
        raise ShoalError(f"callbacks must be instances of shoal.Callback, unlike {callback!r}.")
    for name in dir(type(callback)):
        if name.startswith("on_") and name not in HOOKS and callable(getattr(callback, name)):
            raise ShoalError(
                f"{type(callback).__name__}.{name} would never be called. The hooks are "
                f"{', '.join(HOOKS)}. Use one of those, or another name for a helper."
            )


def _keys(callbacks: Iterable[Callback]) -> Iterable[str]:
    seen: Counter[str] = Counter()
    for key in (callback.state_key for callback in callbacks):
        seen[key] += 1
        yield key if seen[key] == 1 else f"{key} #{seen[key]}"


def _as_json(callback: Callback) -> str:
    state, name = callback.state_dict(), f"{type(callback).__name__}.state_dict()"
    try:
        text = json.dumps(state)
    except (TypeError, ValueError) as error:
        raise ShoalError(
            f"{name} is not JSON: {error}. Return numbers, text, lists and dicts; for a tensor, "
            "its tolist()."
        ) from None
    if len(text) > _MOST_STATE_BYTES:
        raise ShoalError(f"{name} is over {_MOST_STATE_BYTES >> 20} MiB. Keep the bulk in a file.")
    return text
