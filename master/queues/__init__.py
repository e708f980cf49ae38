"""Which trainer gets which batches: a queue for async mode, and one for sync mode."""
