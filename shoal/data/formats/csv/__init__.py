"""The "csv" format."""
