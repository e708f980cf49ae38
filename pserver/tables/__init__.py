"""A shard's rows of embedding tables."""
