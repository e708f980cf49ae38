"""The user's optimizers and schedulers, as a job needs them."""
