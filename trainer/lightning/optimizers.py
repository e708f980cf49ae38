"""From what `configure_optimizers` returns to a Trainer's arguments."""

from collections.abc import Mapping, Sequence
from typing import Any

from shoal.errors import ShoalError


def trainer_arguments(configured: Any) -> dict[str, Any]:
    if configured is None:
        raise ShoalError("configure_optimizers() has returned None. Return an optimizer.")
    entries, schedulers = _listed(configured), []
    if len(entries) == 2 and isinstance(entries[0], Sequence):
        entries, schedulers = list(entries[0]), _listed(entries[1])
    optimizers = [entry["optimizer"] if isinstance(entry, Mapping) else entry for entry in entries]
    configs = [_config(scheduler, None) for scheduler in schedulers] + [
        _config(entry["lr_scheduler"], entry.get("monitor"))
        for entry in entries
        if isinstance(entry, Mapping) and entry.get("lr_scheduler")
    ]
    arguments: dict[str, Any] = {"optimizer": optimizers[0] if len(optimizers) == 1 else optimizers}
    if configs:
        arguments["scheduler"] = [config["scheduler"] for config in configs]
    for key in ("interval", "monitor"):
        if len(values := {config[key] for config in configs if config[key]}) > 1:
            raise ShoalError(f"The schedulers differ in their {key!r}. Give them all the same.")
        arguments |= {f"scheduler_{key}": value for value in values}
    return arguments


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Sequence) else [value]


def _config(given: Any, monitor: str | None) -> dict[str, Any]:
    config = dict(given) if isinstance(given, Mapping) else {"scheduler": given}
    if config.get("frequency", 1) != 1:
        raise ShoalError("Shoal cannot honour a scheduler's 'frequency'. Leave it out.")
    return {"interval": "epoch", "monitor": monitor} | config
