"""What any one process needs: its settings, log, signals, exit status and memory."""
