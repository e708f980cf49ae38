"""Real processes, a real etcd and scripts, for the tests and the chaos runs."""
