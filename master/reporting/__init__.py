"""What the master tells of a job: its speed and loss, its history, and its figures for Prometheus."""
