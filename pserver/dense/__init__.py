"""A shard's blocks of ordinary tensors, with their optimizer state and their average."""
