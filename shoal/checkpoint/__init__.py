"""The checkpoint format, which docs/checkpoints.md describes."""
