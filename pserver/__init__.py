"""A shard: it holds a share of the tensors, applies gradients to them, and keeps the ledger."""
