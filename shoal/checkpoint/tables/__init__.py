"""A checkpoint's tables. Each is a base and deltas, in files whose rows are in order of key."""
