"""A trainer's side of the protocol. It knows nothing of torch."""
