"""From files to batches: the dataset, its index, and the plan of tasks."""
