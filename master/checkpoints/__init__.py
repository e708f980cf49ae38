"""Taking checkpoints, committing them as the job's, and going back to one."""
