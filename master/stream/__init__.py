"""A stream's segments, on their way from the storage to the job."""
