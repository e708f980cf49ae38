"""What can be told of a job beyond its status: its tables' sizes, its curves and its history.

The master writes the last two into the job's folder, where they outlast its processes.
"""
