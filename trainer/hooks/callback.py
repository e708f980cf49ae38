"""The class that callbacks derive from."""

from typing import Any


class Callback:
    """Override the hooks that you need. Each takes the trainer, and may leave out what follows.

    A batch hook runs in the trainer that runs the batch, and on_log in one trainer. Each of the
    others is a job hook: it runs in one trainer while training stands still.
    """

    runs_last = False  # after the other callbacks, so that it sees what they have logged
    on_step_end_interval = 0  # it runs at each multiple of this step
    on_log_interval = 50  # how many of an epoch's steps each call is about

    def on_fit_start(self, trainer: Any, *args: Any, **keywords: Any) -> None:
        """(trainer, model)"""

    def on_train_epoch_start(self, trainer: Any, *args: Any, **keywords: Any) -> None:
        """(trainer, model)"""

    def on_train_batch_start(self, trainer: Any, *args: Any, **keywords: Any) -> None:
        """(trainer, model, batch, batch_idx)"""

    def on_train_batch_end(self, trainer: Any, *args: Any, **keywords: Any) -> None:
        """(trainer, model, outputs, batch, batch_idx)"""

    def on_log(self, trainer: Any, *args: Any, **keywords: Any) -> None:
        """(trainer, model, line)"""

    def on_step_end(self, trainer: Any, *args: Any, **keywords: Any) -> None:
        """(trainer, model)"""

    def on_validation_start(self, trainer: Any, *args: Any, **keywords: Any) -> None:
        """(trainer, model)"""

    def on_validation_batch_end(self, trainer: Any, *args: Any, **keywords: Any) -> None:
        """(trainer, model, outputs, batch, batch_idx)"""

    def on_validation_end(self, trainer: Any, *args: Any, **keywords: Any) -> None:
        """(trainer, model)"""

    def on_train_epoch_end(self, trainer: Any, *args: Any, **keywords: Any) -> None:
        """(trainer, model)"""

    def on_fit_end(self, trainer: Any, *args: Any, **keywords: Any) -> None:
        """(trainer, model)"""

    def keeps_checkpoint(self, trainer: Any, prefix: str, step: int) -> bool:
        """Whether it still wants a checkpoint that a callback has dropped."""
        return False

    def state_dict(self) -> dict[str, Any]:
        """What job hooks must remember, as JSON. It is saved and rolled back with the weights."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take over what `state_dict` gave, in this trainer or another."""

    @property
    def state_key(self) -> str:
        """The name that its state is saved under."""
        return type(self).__qualname__
