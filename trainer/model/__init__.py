"""The user's model, optimizers and schedulers, as a job needs them."""
