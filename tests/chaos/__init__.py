"""Real processes on a real etcd, killed, paused and cut off at random, against a calm run."""
