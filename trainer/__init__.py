"""The trainer: it runs the user's model, and is the only role that imports torch."""
