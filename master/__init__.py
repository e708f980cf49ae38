"""The master: it deals out tasks, takes checkpoints, and recovers the job."""
