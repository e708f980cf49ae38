"""Which of a LightningModule's methods run when, and which cannot."""

from typing import Any

from shoal.errors import ShoalError

# For each of a Callback's job hooks.
JOB_HOOKS = {
    "on_fit_start": ("on_fit_start", "on_train_start"),
    "on_train_epoch_start": ("on_train_epoch_start",),
    "on_validation_start": ("on_validation_start", "on_validation_epoch_start"),
    "on_validation_end": ("on_validation_epoch_end", "on_validation_end"),
    "on_train_epoch_end": ("on_train_epoch_end",),
    "on_fit_end": ("on_train_end", "on_fit_end"),
}
_REMEDIES = {
    "The shards run the optimizer, and the Trainer its scheduler and gradient_clip_val": (
        "optimizer_step optimizer_zero_grad lr_scheduler_step configure_gradient_clipping backward "
        "on_before_backward on_after_backward on_before_optimizer_step on_before_zero_grad"
    ),
    "Keep that state in buffers, or in a shoal.Callback's state_dict": (
        "on_save_checkpoint on_load_checkpoint"
    ),
    "Pass shoal's callbacks to fit": "configure_callbacks",
    "Do that in on_after_batch_transfer": "transfer_batch_to_device",
    "Do that in validation_step": (
        "on_validation_model_eval on_validation_model_train on_validation_model_zero_grad"
    ),
    "Do that after fit": "teardown",
    "Lightning 2 has dropped it too. Use self.log": (
        "training_step_end training_epoch_end validation_step_end validation_epoch_end"
    ),
}


def defines(module: Any, name: str) -> bool:
    """Whether the method is the user's, and not Lightning's empty one."""
    method = getattr(module, name, None)
    home = getattr(method, "__module__", "") or ""
    return bool(method) and not home.startswith(
        ("lightning.pytorch.core", "pytorch_lightning.core")
    )


def check_module(module: Any) -> None:
    kind = type(module).__name__
    for name in ("training_step", "configure_optimizers"):
        if not (hasattr(module, "automatic_optimization") and defines(module, name)):
            raise ShoalError(f"from_lightning needs a LightningModule with {name}, unlike {kind}.")
    if not module.automatic_optimization:
        raise ShoalError(
            f"{kind} sets automatic_optimization = False, but the shards step all optimizers once "
            "for a batch. Return the loss from training_step, or write a loop over batches()."
        )
    for remedy, names in _REMEDIES.items():
        for name in names.split():
            if defines(module, name):
                raise ShoalError(f"Shoal cannot honour {kind}.{name}. Remove it. {remedy}.")
