"""One `fit` or `batches` in a trainer: its place in the job, its weights, and the batch loop."""
