"""The small key-value store that a job's processes agree through: etcd, or SQLite on one host."""
