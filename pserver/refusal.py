"""How a shard turns a request away."""


class RefusedError(Exception):
    """The request is for another shard, generation, term or barrier, or makes no sense."""
