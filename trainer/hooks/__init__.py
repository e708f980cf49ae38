"""Runs the user's callbacks and validation, and holds what they see of the job."""
