"""One `fit` or `batches` in a trainer: its place in the job, its stage, and the batch loop."""
