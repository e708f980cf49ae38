"""Starts a job's processes, and restarts those that die."""
