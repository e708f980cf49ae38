"""Calls a job's callbacks, and keeps their state in step with the job's."""

import inspect
import json
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from shoal.errors import ShoalError
from shoal.trainer.callbacks.early_stopping import EarlyStopping
from shoal.trainer.callbacks.logger import Logger
from shoal.trainer.callbacks.model_checkpoint import ModelCheckpoint
from shoal.trainer.failures import blamed
from shoal.trainer.hooks.callback import Callback
from shoal.trainer.hooks.state import State

HOOKS = [name for name in vars(Callback) if name.startswith("on_")]
_STOCK = (EarlyStopping, Logger, ModelCheckpoint)
_MOST_STATE_BYTES = 1 << 20


class Callbacks:
    def __init__(self, given: Callback | Iterable[Callback] | None, trainer: Any) -> None:
        listed = list(given) if isinstance(given, Iterable) else [given] if given else []
        for callback in listed:
            _check(callback)
        # Ours run last, so that they see what the user's have logged.
        self.all = sorted(listed, key=lambda callback: isinstance(callback, _STOCK))
        loggers = [callback for callback in self.all if isinstance(callback, Logger)]
        if len(loggers) > 1:
            raise ShoalError("A job has one log. Pass one Logger.")
        self.logger = loggers[0] if loggers else None
        self._savers = [callback for callback in self.all if isinstance(callback, ModelCheckpoint)]
        self._trainer = trainer
        self._hooks = {
            name: [_Hook(method) for c in self.all if (method := _overridden(c, name))]
            for name in HOOKS
        }
        self._keyed = dict(zip(_keys(self.all), self.all, strict=True))
        self._initial = {key: json.loads(_as_json(c)) for key, c in self._keyed.items()}
        self._text = ""  # the job's state, as last loaded or made here

    @property
    def every_n_steps(self) -> list[int]:
        return sorted({saver._steps for saver in self._savers} - {0})

    def has(self, name: str) -> bool:
        return bool(self._hooks.get(name))

    def has_users(self, name: str) -> bool:
        return any(not hook.stock for hook in self._hooks.get(name, ()))

    def call(self, name: str, **arguments: Any) -> None:
        """Raises Failure. `arguments` are those that follow the model, in Lightning's order."""
        offered = {"trainer": self._trainer, "model": self._trainer.model} | arguments
        for hook in self._hooks[name]:
            hook(offered)

    def end_step(self, state: State) -> None:
        for saver in self._savers:
            saver._on_step_end(state)

    def keeps(self, name: str, state: State) -> bool:
        return any(saver._wants(name, state.epoch_steps) for saver in self._savers)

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

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method, self._name = method, getattr(method, "__qualname__", repr(method))
        self.stock = str(getattr(method, "__module__", "")).startswith(__package__)
        parameters = inspect.signature(method).parameters.values()
        self._names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._takes_all = any(p.kind is p.VAR_POSITIONAL for p in parameters)

    def __call__(self, offered: dict[str, Any]) -> None:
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
