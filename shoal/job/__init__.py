"""What a job is to every role: its spec, record, run, agenda, status and folder."""
