"""What the master tells of a job: its speed and loss, for the status, TensorBoard and Prometheus."""
