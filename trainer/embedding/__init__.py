"""The modules whose tables live on the shards, and their ids."""
