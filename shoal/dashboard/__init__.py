"""The read-only page that shows a job in a browser: its server, its figures, and its files."""
