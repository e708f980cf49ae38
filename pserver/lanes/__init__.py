"""The shard's end of the lanes: a server for each kind, and the requests that they share."""
