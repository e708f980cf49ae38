"""The user's model, as a job needs it."""
