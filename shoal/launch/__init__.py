"""Starts a job's processes, on one machine, on several, under Slurm or on Ray, and restarts the dead."""
