"""The small key-value store that a job's processes agree through.

It is etcd, or else SQLite on one host, which that host may serve to others as their head.
"""
