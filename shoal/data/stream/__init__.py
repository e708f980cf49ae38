"""Data that keeps arriving: which files are new and whole, and the log of those that were taken."""
